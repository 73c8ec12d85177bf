#include "run/round_summand.h"

namespace zeroband {

RoundSummand::RoundSummand(std::shared_ptr<const OuterState> state,
                           std::shared_ptr<const Tiling> tiling, uint32_t fragment,
                           ShardArrays weights, float scale, BufferPool& pool)
    : state_(std::move(state)),
      holding_(*state_->holding()),
      tiling_(std::move(tiling)),
      weights_(std::move(weights)),
      scale_(scale),
      pool_(pool),
      scratch_(pool.take(kChunkValues * sizeof(float))) {
  const auto range = std::ranges::equal_range(tiling_->chunks(), fragment, {}, &Chunk::fragment);
  chunks_ = {range.begin(), range.end()};
}

void RoundSummand::take_in(const Stretch& stretch, std::span<float> piece) {
  const float* anchor = nullptr;
  if (holding_.rules.outer_step) {
    const size_t at = holding_.offsets[stretch.shard] + stretch.in_shard;
    const uint32_t parameter = holding_.shards[stretch.shard].parameter;
    anchor = &state_->anchor().floats()[at];
    digest_ += zeroband::digest({anchor, stretch.count}, mix(1, parameter) + stretch.in_parameter);
    digest_ += zeroband::digest(state_->momentum().floats().subspan(at, stretch.count),
                                mix(2, parameter) + stretch.in_parameter);
  }
  if (scale_ == 0) return;
  const ShardArray& weights = weights_.at(stretch.shard);
  if (weights.data == nullptr) throw std::logic_error("a round lacks its fragment's weights");
  squares_ +=
      pseudo_gradient(anchor, weights.data + (stretch.in_shard * element_bytes(weights.dtype)),
                      weights.dtype, scale_, piece.subspan(stretch.in_piece, stretch.count));
}

Buffer RoundSummand::contribution(size_t chunk, std::span<const Buffer> /*inputs*/) {
  const Codec codec = holding_.rules.codec;
  Buffer encoded = pool_.take(scale_ == 0 ? 0 : wire_bytes(chunk));
  size_t offset = 0;
  for (const Piece& piece : chunks_[chunk].pieces) {
    const auto values = scratch_.floats().first(piece.count);
    for (const Stretch& stretch : tiling_->stretches(piece)) take_in(stretch, values);
    if (scale_ != 0) encode(codec, values, encoded.data() + offset);
    offset += encoded_bytes(codec, piece.count);
  }
  return encoded;
}

void RoundSummand::combine(size_t chunk, std::span<const Part> parts, std::byte* out) {
  const Codec codec = holding_.rules.codec;
  double total = 0;
  for (const Part& part : parts) total += static_cast<double>(part.weight);
  size_t offset = 0;
  for (const Piece& piece : chunks_[chunk].pieces) {
    const auto mean = scratch_.floats().first(piece.count);
    std::ranges::fill(mean, 0.0F);
    for (const Part& part : parts) {
      if (part.weight == 0 || part.bytes.empty()) continue;
      decode_add(codec, part.bytes.data() + offset,
                 static_cast<float>(static_cast<double>(part.weight) / total), mean);
    }
    encode(codec, mean, out + offset);
    offset += encoded_bytes(codec, piece.count);
  }
}

}  // namespace zeroband
