// When an island last got anywhere, as its coordinator sees it in the island's metrics.
#pragma once

#include <optional>

#include "protocol/status.h"

namespace zeroband {

struct Progress {
  static constexpr Time kNever = Time::min() / 2;

  struct Sample {
    Time at;
    double fetched;
  };

  void observe(Time now, const Metrics& before, const Metrics& after) {
    if (after.steps != before.steps) {
      stepped = now;
      if (!stepping_since) stepping_since = now;
    }
    if (after.bytes_received != before.bytes_received) received = now;
    if (after.bytes_fetched != before.bytes_fetched) fetched = now;
    if (after.fetched <= 0 || after.fetched < before.fetched) {
      first_sample.reset();
    } else if (!first_sample) {
      first_sample = {now, after.fetched};
    }
  }

  // For how long it has been taking steps since its last round.
  [[nodiscard]] Time lead() const { return stepping_since ? stepped - *stepping_since : Time(0); }

  Time stepped = kNever;
  Time received = kNever;  // In an all-reduce.
  Time fetched = kNever;   // In a download.
  std::optional<Time> stepping_since;
  std::optional<Sample> first_sample;  // Of its present download.
};

}  // namespace zeroband
