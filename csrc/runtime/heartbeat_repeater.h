// A rank's heartbeat is made on its data thread, which can be held up for seconds: by a new tiling,
// a large copy, or memory that is given back. The control thread then repeats the last one. It
// stops after the round timeout, so a data thread that hangs for good still takes its island out.
#pragma once

#include "protocol/control.h"
#include "runtime/link_monitor.h"

namespace zeroband {

class HeartbeatRepeater {
 public:
  HeartbeatRepeater(const Profile& profile, Time now)
      : period_(heartbeat_period(Time(profile.heartbeat_timeout_ms))),
        patience_(profile.round_timeout_ms),
        heard_(now) {}

  // Sees all that the data thread says.
  void observe(Time now, const RankMessage& message) {
    heard_ = now;
    if (const auto* heartbeat = std::get_if<Heartbeat>(&message)) last_ = *heartbeat;
  }

  // To be called once a period.
  [[nodiscard]] std::optional<Heartbeat> tick(Time now) const {
    if (now - heard_ <= 2 * period_ || now - heard_ > patience_) return std::nullopt;
    Heartbeat repeated = last_;
    repeated.held_up = true;
    return repeated;
  }

  [[nodiscard]] Time period() const { return period_; }

 private:
  Time period_;
  Time patience_;
  Time heard_;
  Heartbeat last_;
};

}  // namespace zeroband
