#include "diloco/round_reduction.h"

namespace zeroband {

RoundReduction::RoundReduction(std::shared_ptr<const Mode> mode,
                               std::shared_ptr<const Tiling> tiling, uint32_t fragment,
                               Codecs codecs, ShardArrays given, float scale, BufferPool& pool)
    : mode_(std::move(mode)),
      tiling_(std::move(tiling)),
      chunks_(std::ranges::equal_range(tiling_->chunks(), fragment, {}, &Chunk::fragment)),
      codecs_(codecs),
      given_(std::move(given)),
      scale_(scale),
      pool_(pool) {
  const Id layout = mode_->model()->layout_id;
  for (size_t index = 0; index < chunks_.size(); ++index) {
    const Chunk& chunk = chunks_[index];
    if (!mode_->keeps(*tiling_, chunk)) continue;
    kept_.push_back({.index = index});
    const uint32_t sender = tiling_->holder(chunk, layout);
    for (const uint32_t rank : tiling_->replicas(chunk, layout)) {
      if (mode_->sharers()->keeps(rank, chunk.id, sender)) kept_.back().keepers.push_back(rank);
    }
  }
}

std::vector<Buffer> RoundReduction::spread(std::vector<Buffer> results) const {
  std::vector<Buffer> all(chunks_.size());
  for (size_t i = 0; i < kept_.size(); ++i) all[kept_[i].index] = std::move(results.at(i));
  return all;
}

std::pair<Buffer, Summary> RoundReduction::encode(size_t chunk,
                                                  std::span<const Buffer> /*inputs*/) const {
  const Buffer encoded = pool_.take(scale_ == 0 ? 0 : max_bytes(chunk, FrameType::contribution));
  size_t length = 0;
  Summary summary;
  for (const Piece& piece : at(chunk).pieces) {
    const std::span<float> values = scratch_floats(piece.count);
    for (const Segment& segment : tiling_->segments(piece)) {
      summary.digest += mode_->digest_of(segment);
      if (scale_ == 0) continue;
      const ShardArray& given = given_.at(segment.shard);
      if (given.data == nullptr) throw std::logic_error("a round lacks its fragment's weights");
      summary.squares +=
          mode_->read(segment, given, scale_, values.subspan(segment.in_piece, segment.count));
    }
    if (scale_ != 0) length += codecs_.up.encode(values, encoded.data() + length);
  }
  summary.own_digest = summary.digest;
  summary.imbalance = (replicas(chunk).size() - 1) * summary.digest;
  return {encoded.slice(0, length), summary};
}

Summary RoundReduction::inspect(size_t chunk) const {
  Id digest = 0;
  for (const Piece& piece : at(chunk).pieces) {
    for (const Segment& segment : tiling_->segments(piece)) digest += mode_->digest_of(segment);
  }
  return {.own_digest = digest, .imbalance = -digest};
}

size_t RoundReduction::combine(size_t chunk, std::span<const Contribution> contributions,
                               std::byte* out) const {
  double total = 0;
  for (const Contribution& each : contributions) total += static_cast<double>(each.weight);
  std::vector<std::pair<const std::byte*, float>> terms;
  for (const Contribution& each : contributions) {
    if (each.weight == 0 || each.bytes.empty()) continue;
    terms.emplace_back(each.bytes.data(),
                       static_cast<float>(static_cast<double>(each.weight) / total));
  }
  size_t length = 0;
  for (const Piece& piece : at(chunk).pieces) {
    const std::span<float> mean = scratch_floats(piece.count);
    std::ranges::fill(mean, 0.0F);
    for (auto& [next, factor] : terms) next += codecs_.up.decode_add(next, factor, mean);
    length += codecs_.down.encode(mean, out + length);
  }
  return length;
}

}  // namespace zeroband
