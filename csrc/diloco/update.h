// A committed round's mean, as it was on the wire. Every rank decodes the same bytes, which is what
// keeps the islands equal bit for bit.
#pragma once

#include <array>
#include <utility>

#include "base/buffer.h"
#include "layout/tiling.h"
#include "protocol/state_version.h"

namespace zeroband {

constexpr size_t kDecodedValues = 16 * kBlockValues;

struct Update {
  std::shared_ptr<const Tiling> tiling;
  std::span<const Chunk> chunks;  // Empty if no steps lay behind the round: it moves nothing.
  std::vector<Buffer> results;    // By chunk. Empty for those that another sharer keeps.
  RoundPlan plan;
  Id from = 0;
  Id to = 0;
  // With error feedback, by chunk as `results`: what the codec has lost of this island's part.
  std::optional<std::vector<Buffer>> residuals;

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

// Calls visit(segment, values) for a chunk's encoding. It is decoded a little at a time, so that
// the values stay in the cache.
template <class Visit>
void for_each_decoded(const Tiling& tiling, const Chunk& chunk, const Codec& codec,
                      const std::byte* encoded, Visit visit) {
  alignas(64) std::array<float, kDecodedValues> decoded;  // NOLINT(*-member-init)
  for (const Piece& piece : chunk.pieces) {
    size_t begin = 0;  // Of `decoded`, in the piece.
    size_t end = 0;
    for (Segment rest : tiling.segments(piece)) {
      while (rest.count > 0) {
        if (rest.in_piece == end) {
          begin = std::exchange(end, std::min(piece.count, end + decoded.size()));
          encoded += codec.decode(encoded, std::span(decoded).first(end - begin));
        }
        Segment part = rest;
        part.count = std::min(rest.count, end - rest.in_piece);
        visit(part, std::span(decoded).subspan(part.in_piece - begin, part.count));
        rest = {rest.shard, rest.in_piece + part.count, rest.in_shard + part.count,
                rest.in_parameter + part.count, rest.count - part.count};
      }
    }
  }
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
