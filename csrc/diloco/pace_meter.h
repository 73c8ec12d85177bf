// How long an island's steps take.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>

namespace zeroband {

class PaceMeter {
 public:
  void add(double seconds) {
    steps_.push_back(seconds);
    if (steps_.size() > kSteps) steps_.pop_front();
  }

  // A mean, because a host that runs ahead of its GPU has many short steps and a few long ones.
  // The longest is left out: it may be an evaluation or a save. 0 until a step has been timed.
  [[nodiscard]] double seconds() const {
    const double sum = std::accumulate(steps_.begin(), steps_.end(), 0.0);
    if (steps_.size() < 2) return sum;
    return (sum - std::ranges::max(steps_)) / static_cast<double>(steps_.size() - 1);
  }

 private:
  static constexpr size_t kSteps = 64;

  std::deque<double> steps_;
};

}  // namespace zeroband
