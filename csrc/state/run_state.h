// The state of a run as a transfer sees it: chunks that can be given and taken.
#pragma once

#include <optional>

#include "codec/codec.h"
#include "layout/tiling.h"
#include "protocol/frames.h"

namespace zeroband {

// A donor's answer for one chunk.
struct Donation {
  FrameType type = FrameType::state;  // Or `updates`.
  Id version = 0;                     // That the chunk is at, once this has been taken in.
  Buffer bytes;
};

class RunState {
 public:
  virtual ~RunState() = default;

  // False if another rank writes the chunk, to memory that the two share.
  [[nodiscard]] virtual bool keeps(const Tiling& tiling, const Chunk& chunk) const = 0;
  // In an island of this layout, the rank at which the chunk crosses between islands.
  [[nodiscard]] virtual uint32_t transfer_rank(const Tiling& tiling, const Chunk& chunk,
                                               Id layout) const = 0;

  // What brings the chunk from the version `have` towards `committed`; nothing if it cannot be
  // given just now.
  virtual std::optional<Donation> donate(const Tiling& tiling, const Chunk& chunk, Id have,
                                         Id committed, BufferPool& pool) = 0;
  // A chunk of a state that is being fetched, for another replica in this island.
  virtual Buffer pass_on(const Tiling& tiling, const Chunk& chunk, BufferPool& pool) const = 0;

  // What an update of the chunk adds to a download that has it already.
  [[nodiscard]] virtual double update_bytes(const Chunk& /*chunk*/, CodecId /*codec*/) const {
    return 0;
  }
  // Whether a donation of this type and length makes sense for the chunk.
  [[nodiscard]] virtual bool fits(const Chunk& chunk, FrameType type, size_t length) const = 0;
  // `first`: nothing has been taken for the chunk yet, so updates apply to the island's own state.
  // Throws PeerError, and changes nothing, if the donation is malformed.
  virtual void take(const Tiling& tiling, const Chunk& chunk, const Donation& donation,
                    bool first) = 0;
};

}  // namespace zeroband
