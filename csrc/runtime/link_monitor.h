// Makes a rank's heartbeat: the health of its links, and its metrics.
#pragma once

#include "protocol/channel.h"
#include "transport/transport.h"

namespace zeroband {

inline Time heartbeat_period(Time timeout) {
  return std::min(timeout / kBeatsPerTimeout, Time(500));
}

class LinkMonitor {
 public:
  LinkMonitor(const Transport& transport, Time timeout)
      : transport_(transport), timeout_(timeout) {}

  // A link to this island broke during an operation. One that connects but keeps breaking counts
  // as down, or the operation would be redone for ever.
  void on_break(Id island, Time now);
  void end_operation() { streaks_.clear(); }
  void set_metrics(const Metrics& metrics) { metrics_ = metrics; }
  // The heartbeat, if one is due or the links' health has changed.
  std::optional<Heartbeat> tick(Time now);

 private:
  struct Streak {
    Time began;
    size_t breaks = 0;
    bool unusable = false;
  };

  const Transport& transport_;
  Time timeout_;
  std::map<Id, Streak> streaks_;
  Metrics metrics_;
  LinkHealth reported_;
  Time reported_at_{};
};

}  // namespace zeroband
