// The numbers that islands have reported, over the coordinator's whole life and in bounded memory.
// When a series is full, each two of its points become their mean.
#pragma once

#include <map>

#include "protocol/status.h"

namespace zeroband {

class NumberHistory {
 public:
  // Adds those of `now` that are not in `before`.
  void add(Time time, const std::string& island, const std::vector<Number>& before,
           const std::vector<Number>& now);
  [[nodiscard]] std::vector<Series> all() const;

 private:
  struct Kept {
    std::vector<Point> points;
    uint64_t samples_per_point = 1;
    uint64_t in_last_point = 0;
    Time updated{};

    void add(Point sample);
  };

  std::map<std::pair<std::string, std::string>, Kept> series_;
};

}  // namespace zeroband
