// What lets a link outlive its connections: each frame is kept until the peer has acknowledged it,
// is sent again if its connection breaks first, and is taken only once.
#pragma once

#include <algorithm>
#include <deque>
#include <set>

#include "protocol/frames.h"

namespace zeroband {

// The frames that one connection has taken, in order, and the peer has not acknowledged.
using Unacknowledged = std::deque<Frame>;

// Drops the frames up to the one with this serial. Returns the bytes of their payloads.
inline size_t acknowledge(Unacknowledged& frames, uint64_t serial) {
  const auto last =
      std::ranges::find(frames, serial, [](const Frame& frame) { return frame.header.serial; });
  if (last == frames.end()) return 0;
  size_t bytes = 0;
  std::for_each(frames.begin(), last + 1, [&](const Frame& each) { bytes += each.payload.size(); });
  frames.erase(frames.begin(), last + 1);
  return bytes;
}

// The serials that a receiver has taken, over any of a link's connections.
class TakenSerials {
 public:
  [[nodiscard]] bool contains(uint64_t serial) const {
    return serial != 0 && (serial < floor_ || above_.contains(serial));
  }
  void add(uint64_t serial) {
    above_.insert(serial);
    raise_floor(floor_);
  }
  // The sender will never again send a serial below this one.
  void raise_floor(uint64_t floor) {
    floor_ = std::max(floor_, floor);
    for (; !above_.empty() && *above_.begin() <= floor_; above_.erase(above_.begin())) {
      if (*above_.begin() == floor_) ++floor_;
    }
  }
  [[nodiscard]] uint64_t floor() const { return floor_; }

 private:
  uint64_t floor_ = 0;
  std::set<uint64_t> above_;
};

}  // namespace zeroband
