// A committed round's mean, as it was on the wire. Every rank decodes the same bytes, which is what
// keeps the islands equal bit for bit.
#pragma once

#include "base/buffer.h"
#include "layout/tiling.h"
#include "protocol/state_version.h"

namespace zeroband {

struct Update {
  std::shared_ptr<const Tiling> tiling;
  std::span<const Chunk> chunks;  // Empty if no steps lay behind the round: it moves nothing.
  std::vector<Buffer> results;    // By chunk.
  RoundPlan plan;
  Id from = 0;
  Id to = 0;

  // Empty if the update leaves the chunk alone.
  [[nodiscard]] Buffer of(const Chunk& chunk) const {
    const auto found = std::ranges::lower_bound(chunks, chunk.id, {}, &Chunk::id);
    if (found == chunks.end() || found->id != chunk.id) return {};
    return results[static_cast<size_t>(found - chunks.begin())];
  }
};

// A chunk is encoded piece by piece, end to end.
inline size_t max_encoded_bytes(const Chunk& chunk, const Codec& codec) {
  size_t bytes = 0;
  for (const Piece& piece : chunk.pieces) bytes += codec.max_bytes(piece.count);
  return bytes;
}

inline bool is_encoding_of(const Chunk& chunk, const Codec& codec, std::span<const std::byte> in) {
  for (const Piece& piece : chunk.pieces) {
    const std::optional<size_t> length = codec.measure(in, piece.count);
    if (!length) return false;
    in = in.subspan(*length);
  }
  return in.empty();
}

}  // namespace zeroband
