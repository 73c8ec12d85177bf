// Estimates a link's speed as the best that it has lately sustained. An average would not do:
// a fast island spends much of a round waiting for a slow one.
#pragma once

#include <algorithm>
#include <deque>
#include <utility>

#include "base/types.h"

namespace zeroband {

class BandwidthMeter {
 public:
  void sample(Time now, uint64_t bytes_since_last) {
    total_ += bytes_since_last;
    if (bytes_since_last >= kLeastBusyBytes) {
      if (now - moved_at_ > kLongestPause) busy_since_ = now;
      moved_at_ = now;
      sustained_ = sustained_ || now - busy_since_ >= kWindow;
    }
    samples_.emplace_back(now, total_);
    while (samples_.size() > 1 && now - samples_[1].first >= kWindow) samples_.pop_front();
    const auto& [then, total_then] = samples_.front();
    if (now - then < kWindow) return;
    // The link is at least as fast as its best window, even one with a pause in it.
    peak_ = std::max(peak_, static_cast<double>(total_ - total_then) /
                                std::chrono::duration<double>(now - then).count());
  }

  void end_operation() {
    // A short burst says too little about the link.
    if (std::exchange(sustained_, false)) peaks_.push_back(peak_);
    if (peaks_.size() > kOperations) peaks_.pop_front();
    peak_ = 0;
    moved_at_ = -kWindow;
  }

  // 0 until an operation has kept the link busy for a whole window.
  [[nodiscard]] double bytes_per_second() const {
    return peaks_.empty() ? 0 : std::ranges::max(peaks_);
  }

 private:
  static constexpr Time kWindow{400};
  // Acknowledgements come in bursts, so a full link also shows nothing for a while.
  static constexpr Time kLongestPause{100};
  static constexpr uint64_t kLeastBusyBytes = 4096;
  static constexpr size_t kOperations = 4;

  std::deque<std::pair<Time, uint64_t>> samples_;
  uint64_t total_ = 0;
  Time moved_at_ = -kWindow;
  Time busy_since_{};
  bool sustained_ = false;
  double peak_ = 0;
  std::deque<double> peaks_;
};

}  // namespace zeroband
