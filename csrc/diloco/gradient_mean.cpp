#include "diloco/gradient_mean.h"

#include <utility>

#include "kernels/outer_step.h"

namespace zeroband {
namespace {

// Weights and optimizer state, for each value of a full chunk.
constexpr size_t kMaxPartBytes = 64 * kChunkValues;

}  // namespace

double GradientMean::read(const Segment& segment, const ShardArray& given, float scale,
                          std::span<float> out) const {
  return pseudo_gradient(nullptr, given.at(segment), given.dtype, scale, out);
}

void GradientMean::apply(const Update& update, const ShardArrays& out) {
  const Codec& codec = codec_of(update.plan.codec_down);
  for (size_t i = 0; i < update.chunks.size() && !out.empty(); ++i) {
    const std::byte* encoded = update.results[i].data();
    for (const Piece& piece : update.chunks[i].pieces) {
      const std::span<float> mean = scratch_floats(piece.count);
      encoded += codec.decode(encoded, mean);
      for (const Segment& segment : update.tiling->segments(piece)) {
        const ShardArray& gradient = out.at(segment.shard);
        if (gradient.data == nullptr) continue;
        narrow(mean.subspan(segment.in_piece, segment.count), gradient.dtype, gradient.at(segment));
      }
    }
  }
}

std::optional<Buffer> GradientMean::complete() {
  size_t size = 0;
  for (const auto& [id, part] : parts_) size += part.size();
  snapshot_ = Buffer::allocate(size);
  std::byte* next = snapshot_->data();
  for (const auto& [id, part] : std::exchange(parts_, {})) {
    next = std::ranges::copy(part.bytes(), next).out;
  }
  return snapshot_;
}

std::optional<Donation> GradientMean::donate(const Tiling& tiling, const Chunk& chunk, Id /*have*/,
                                             Id committed, BufferPool& /*pool*/) {
  if (!snapshot_) return std::nullopt;
  const auto index = static_cast<size_t>(&chunk - tiling.chunks().data());
  const size_t begin = snapshot_->size() * index / tiling.chunks().size();
  const size_t end = snapshot_->size() * (index + 1) / tiling.chunks().size();
  return Donation{FrameType::state, committed, snapshot_->slice(begin, end - begin)};
}

bool GradientMean::fits(const Chunk& /*chunk*/, FrameType type, size_t length) const {
  return type == FrameType::state && length <= kMaxPartBytes;
}

void GradientMean::take(const Tiling& /*tiling*/, const Chunk& chunk, const Donation& donation,
                        bool /*first*/) {
  parts_[chunk.id] = donation.bytes;
}

}  // namespace zeroband
