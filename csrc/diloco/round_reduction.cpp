#include "diloco/round_reduction.h"

#include "codec/dense.h"
#include "kernels/outer_step.h"

namespace zeroband {
namespace {

std::span<const Chunk> chunks_in(const Tiling& tiling, const RoundPlan& plan) {
  const std::span<const Chunk> all = tiling.chunks();
  const auto first = std::ranges::lower_bound(all, plan.fragment, {}, &Chunk::fragment);
  return {first, std::partition_point(first, all.end(), [&](const Chunk& chunk) {
            return plan.covers(chunk.fragment);
          })};
}

}  // namespace

RoundReduction::RoundReduction(std::shared_ptr<const Mode> mode,
                               std::shared_ptr<const Tiling> tiling, const RoundPlan& plan,
                               Codecs codecs, ShardArrays given, float scale, BufferPool& pool)
    : mode_(std::move(mode)),
      tiling_(std::move(tiling)),
      chunks_(chunks_in(*tiling_, plan)),
      up_(codecs.up),
      down_(codecs.down),
      probes_(plan.probe != 0),
      feeds_back_(scale != 0 && (plan.feedback || !mode_->residual().empty())),
      given_(std::move(given)),
      scale_(scale),
      pool_(pool) {
  const Id layout = mode_->model()->layout_id;
  for (size_t index = 0; index < chunks_.size(); ++index) {
    const Chunk& chunk = chunks_[index];
    if (!mode_->keeps(*tiling_, chunk) || (probes_ && chunk.id % plan.probe != 0)) continue;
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

std::optional<std::vector<Buffer>> RoundReduction::residuals() const {
  if (!feeds_back_) return std::nullopt;
  std::vector<Buffer> own;
  own.reserve(kept_.size());
  for (const Kept& each : kept_) own.push_back(each.residual);
  return spread(std::move(own));
}

Sums RoundReduction::sums() const {
  Sums total;
  for (const Kept& each : kept_) total += each.sums;
  return total;
}

void RoundReduction::add_residual(std::span<const Segment> segments,
                                  std::span<float> values) const {
  const std::span<const float> residual = mode_->residual();
  if (residual.empty()) return;
  for (const Segment& segment : segments) {
    const auto own = std::as_bytes(residual.subspan(mode_->model()->offset_of(segment)));
    fp32_codec().decode_add(own.data(), 1, values.subspan(segment.in_piece, segment.count));
  }
}

std::pair<Buffer, Summary> RoundReduction::contribution_to(size_t chunk) const {
  const Kept& kept = kept_[chunk];
  const Buffer encoded = pool_.take(scale_ == 0 ? 0 : max_bytes(chunk, FrameType::contribution));
  if (feeds_back_) kept.residual = pool_.take(plain_bytes(chunk));
  std::span<float> lost = kept.residual.floats();
  size_t length = 0;
  Summary summary;
  for (const Piece& piece : at(chunk).pieces) {
    const std::span<float> room = scratch_floats(2 * piece.count);
    const std::span<float> values = room.first(piece.count);
    const std::vector<Segment> segments = tiling_->segments(piece);
    for (const Segment& segment : segments) {
      summary.digest += mode_->digest_of(segment);
      if (scale_ == 0) continue;
      const ShardArray& given = given_.at(segment.shard);
      if (given.data == nullptr) throw std::logic_error("a round lacks its fragment's weights");
      summary.squares +=
          mode_->read(segment, given, scale_, values.subspan(segment.in_piece, segment.count));
    }
    if (scale_ == 0) continue;
    if (feeds_back_) add_residual(segments, values);
    std::byte* out = encoded.data() + length;
    length += up_.encode(values, out);
    if (!feeds_back_) continue;
    const std::span<float> sent = room.subspan(piece.count, piece.count);
    up_.decode(out, sent);
    pseudo_gradient(values.data(), sent.data(), DType::float32, 1, lost.first(piece.count));
    lost = lost.subspan(piece.count);
    kept.sums.codec_squares += sum_of_squares(sent);
  }
  if (feeds_back_) kept.sums.codec_squares -= scale_ * scale_ * summary.squares;
  return {encoded.slice(0, length), summary};
}

std::pair<Buffer, Summary> RoundReduction::encode(size_t chunk,
                                                  std::span<const Buffer> /*inputs*/) const {
  kept_[chunk].sums.values = at(chunk).count;
  if (probes_) {
    const Buffer zeros = pool_.take(max_bytes(chunk, FrameType::contribution));
    std::fill_n(zeros.data(), zeros.size(), std::byte{0});
    return {zeros, {}};
  }
  auto [encoded, summary] = contribution_to(chunk);
  summary.own_digest = summary.digest;
  summary.imbalance = (replicas(chunk).size() - 1) * summary.digest;
  return {std::move(encoded), summary};
}

// Any replica may be the holder in a later view, so each works out the residual for itself.
Summary RoundReduction::inspect(size_t chunk) const {
  if (probes_) return {};
  Id digest = 0;
  if (feeds_back_) {
    digest = contribution_to(chunk).second.digest;
    kept_[chunk].sums = {};  // The holder counts them.
  } else {
    for (const Piece& piece : at(chunk).pieces) {
      for (const Segment& segment : tiling_->segments(piece)) digest += mode_->digest_of(segment);
    }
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
    for (auto& [next, factor] : terms) next += up_.decode_add(next, factor, mean);
    kept_[chunk].sums.mean_squares += sum_of_squares(mean);
    length += down_.encode(mean, out + length);
  }
  return length;
}

}  // namespace zeroband
