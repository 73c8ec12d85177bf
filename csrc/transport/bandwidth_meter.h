// Estimates a link's speed as the best that it has lately sustained. An average would not do:
// a fast island spends much of a round waiting for a slow one.
#pragma once

#include <algorithm>
#include <deque>

#include "base/types.h"

namespace zeroband {

class BandwidthMeter {
 public:
  void sample(Time now, uint64_t bytes_since_last) {
    total_ += bytes_since_last;
    samples_.emplace_back(now, total_);
    while (samples_.size() > 1 && now - samples_[1].first >= kWindow) samples_.pop_front();
    const auto& [then, total_then] = samples_.front();
    if (now - then < kWindow) return;
    // Only a window that was busy throughout says anything about the link.
    const bool busy = std::ranges::adjacent_find(samples_, [](const auto& a, const auto& b) {
                        return b.second - a.second < kLeastBusyBytes;
                      }) == samples_.end();
    if (!busy) return;
    peak_ = std::max(peak_, static_cast<double>(total_ - total_then) /
                                std::chrono::duration<double>(now - then).count());
  }

  void end_operation() {
    if (peak_ > 0) peaks_.push_back(peak_);
    if (peaks_.size() > kOperations) peaks_.pop_front();
    peak_ = 0;
  }

  // 0 until an operation has kept the link busy for a whole window.
  [[nodiscard]] double bytes_per_second() const {
    return peaks_.empty() ? 0 : std::ranges::max(peaks_);
  }

 private:
  static constexpr Time kWindow{400};
  static constexpr uint64_t kLeastBusyBytes = 4096;
  static constexpr size_t kOperations = 4;

  std::deque<std::pair<Time, uint64_t>> samples_;
  uint64_t total_ = 0;
  double peak_ = 0;
  std::deque<double> peaks_;
};

}  // namespace zeroband
