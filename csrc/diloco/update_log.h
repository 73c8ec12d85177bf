// The latest committed updates. An island that is a few rounds behind replays them, which takes far
// fewer bytes than the state.
#pragma once

#include <deque>

#include "diloco/update.h"
#include "kernels/outer_step.h"
#include "protocol/frames.h"

namespace zeroband {

class UpdateLog {
 public:
  // The oldest updates go once the log is larger than `max_bytes`.
  void append(Update update, size_t max_bytes);
  void clear() { updates_.clear(); }

  // The chunk's updates since the version `have`, as the payload of an `updates` frame. Nothing if
  // the log does not reach back so far under this tiling, or they would exceed `max_bytes`.
  std::optional<Buffer> since(Id have, const Tiling& tiling, const Chunk& chunk, size_t max_bytes,
                              BufferPool& pool) const;

 private:
  std::deque<Update> updates_;
};

// One chunk's part of an update, with the rules under which it was committed.
struct LoggedStep {
  const Codec* codec;
  OuterRates rates;
  const std::byte* encoded;
};

// Reads what since() has written. Throws PeerError if any of it is malformed.
std::vector<LoggedStep> read_steps(const Chunk& chunk, std::span<const std::byte> payload);

}  // namespace zeroband
