#include "diloco/outer_optimizer.h"

#include <utility>

#include "base/arithmetic.h"
#include "diloco/state_chunk.h"

namespace zeroband {
namespace {

// Factors are odd, so that no difference is multiplied away.
constexpr Id kMomentumFactor = mix(0, 3) | 1;

// Keeps two parameters that have changed places from having the same digest.
Id factor_of(const Shard& shard) { return mix(1, shard.parameter) | 1; }

uint32_t fragment_of(const LocalModel& model, const Shard& shard) {
  return model.offer.model.parameters[shard.parameter].fragment;
}

}  // namespace

Id state_checksum(std::span<const float> anchor, std::span<const float> momentum, size_t position) {
  return digest(anchor, mix(0, 1) + position) +
         (kMomentumFactor * digest(momentum, mix(0, 2) + position));
}

OuterOptimizer::OuterOptimizer(std::shared_ptr<const LocalModel> model,
                               std::shared_ptr<Sharers> sharers, Buffer residual)
    : Mode(std::move(model), std::move(sharers)), residual_(std::move(residual)) {
  const size_t array = this->model()->values() * sizeof(float);
  const size_t parts = this->sharers()->size() * this->model()->shards.size() * sizeof(Id);
  // The arrays begin on cache lines, and at unlike places in their pages so as not to alias.
  const size_t stride = MemoryFile::whole_pages(array) + 1024;
  const Buffer whole = this->sharers()->allocate((2 * stride) + parts);
  anchor_ = whole.slice(0, array);
  momentum_ = whole.slice(stride, array);
  seal_parts_ = whole.slice(2 * stride, parts);
  if (residual_.data() == nullptr) residual_ = this->sharers()->allocate(array);
}

double OuterOptimizer::read(const Segment& segment, const ShardArray& given, float scale,
                            std::span<float> out) const {
  return pseudo_gradient(&anchor_.floats()[model()->offset_of(segment)], given.at(segment),
                         given.dtype, scale, out);
}

Id OuterOptimizer::checksum_of(const Segment& segment) const {
  const size_t at = model()->offset_of(segment);
  return state_checksum(anchor_.floats().subspan(at, segment.count),
                        momentum_.floats().subspan(at, segment.count), segment.in_parameter);
}

Id OuterOptimizer::digest_of(const Segment& segment) const {
  return factor_of(model()->shards[segment.shard]) * checksum_of(segment);
}

std::vector<Id> OuterOptimizer::checksums() const {
  std::vector<Id> sums(model()->shards.size());
  for (uint32_t index = 0; index < sums.size(); ++index) {
    const Shard& shard = model()->shards[index];
    const auto volume = static_cast<size_t>(shard.box.volume());
    if (volume == 0) continue;
    const auto& shape = model()->offer.model.parameters[shard.parameter].shape;
    for (Segment segment : segments_of(shard.box, 0, volume, shard.box, shape)) {
      segment.shard = index;
      sums[index] += checksum_of(segment);
    }
  }
  return sums;
}

void OuterOptimizer::seal() {
  const std::scoped_lock lock(mutex_);
  seals_ = checksums();
  sealed_as_.reset();
}

void OuterOptimizer::seal_as(Id version) {
  const std::scoped_lock lock(mutex_);
  if (seals_.empty() || sealed_as_.value_or(version) != version) seals_ = checksums();
  sealed_as_ = version;
}

std::vector<Id> OuterOptimizer::seals() const {
  const std::scoped_lock lock(mutex_);
  return seals_;
}

Id OuterOptimizer::seal_of(const RoundPlan& plan) const {
  const std::scoped_lock lock(mutex_);
  Id sum = 0;
  for (size_t index = 0; index < seals_.size(); ++index) {
    const Shard& shard = model()->shards[index];
    if (plan.covers(fragment_of(*model(), shard))) sum += factor_of(shard) * seals_[index];
  }
  return sum;
}

std::span<Id> OuterOptimizer::seal_part(size_t sharer) const {
  const size_t shards = model()->shards.size();
  return {reinterpret_cast<Id*>(seal_parts_.data()) + (sharer * shards), shards};
}

// The same kernel as in step(), on copies, so that the two agree bit for bit.
void OuterOptimizer::preview(const Update& update, const ShardArrays& given,
                             const ShardArrays& out) const {
  const OuterRates rates{update.plan.lr, update.plan.momentum};
  const auto write = [&](const Segment& segment, std::span<float> mean) {
    const std::span<float> copies = scratch_floats(2 * kDecodedValues);
    float* anchor = copies.data();
    float* momentum = &copies[kDecodedValues];
    const size_t at = model()->offset_of(segment);
    std::copy_n(&anchor_.floats()[at], segment.count, anchor);
    std::copy_n(&momentum_.floats()[at], segment.count, momentum);
    outer_step(nullptr, DType::float32, anchor, momentum, mean, rates);
    const ShardArray& sent = given.at(segment.shard);
    const ShardArray& change = out.at(segment.shard);
    if (sent.data == nullptr || change.data == nullptr) return;
    pseudo_gradient(anchor, sent.at(segment), sent.dtype, 1, mean);
    narrow(mean, change.dtype, change.at(segment));
  };
  for_each_result(update, [&](const Chunk& chunk, const std::byte* result) {
    for_each_decoded(*update.tiling, chunk, codec_of(update.plan.codec_down), result, write);
  });
}

template <class Visit>
void OuterOptimizer::for_each_segment(const Tiling& tiling, const Chunk& chunk, Visit visit) const {
  size_t in_chunk = 0;
  for (const Piece& piece : chunk.pieces) {
    for (const Segment& segment : tiling.segments(piece)) {
      visit(in_chunk + segment.in_piece, model()->offset_of(segment), segment.count);
    }
    in_chunk += piece.count;
  }
}

void OuterOptimizer::apply(const Update& update, const ShardArrays& out) {
  const std::scoped_lock lock(mutex_);
  const DefaultArithmetic arithmetic;
  const std::span<Id> own = seal_part(sharers()->position());
  if (!update.chunks.empty()) std::ranges::fill(own, 0);
  half_stepped_ = true;
  const RoundPlan& plan = update.plan;
  for_each_result(update, [&](const Chunk& chunk, const std::byte* result) {
    step(*update.tiling, chunk, {&codec_of(plan.codec_down), {plan.lr, plan.momentum}, result}, out,
         own);
    if (!update.residuals) return;
    const auto index = static_cast<size_t>(&chunk - update.chunks.data());
    const std::span<const float> lost = (*update.residuals)[index].floats();
    for_each_segment(*update.tiling, chunk, [&](size_t in_chunk, size_t at, size_t count) {
      std::copy_n(&lost[in_chunk], count, &residual_.floats()[at]);
    });
  });
  if (update.residuals) use_residual();
  if (sharers()->size() == 1) settle(update);
}

void OuterOptimizer::settle(const Update& update) {
  const std::scoped_lock lock(mutex_);
  for (size_t index = 0; index < seals_.size() && !update.chunks.empty(); ++index) {
    if (!update.plan.covers(fragment_of(*model(), model()->shards[index]))) continue;
    seals_[index] = 0;
    for (size_t each = 0; each < sharers()->size(); ++each) seals_[index] += seal_part(each)[index];
  }
  sealed_as_ = version_ = update.to;
  half_stepped_ = false;
}

void OuterOptimizer::step(const Tiling& tiling, const Chunk& chunk, LoggedStep step,
                          const ShardArrays& out, std::span<Id> seals) {
  const auto move = [&](const Segment& segment, std::span<const float> mean) {
    const ShardArray weights = out.empty() ? ShardArray() : out.at(segment.shard);
    const size_t at = model()->offset_of(segment);
    outer_step(weights.at(segment), weights.dtype, &anchor_.floats()[at], &momentum_.floats()[at],
               mean, step.rates);
    if (!seals.empty()) std::atomic_ref(seals[segment.shard]) += checksum_of(segment);
  };
  for_each_decoded(tiling, chunk, *step.codec, step.encoded, move);
}

void OuterOptimizer::start_at(Id version) {
  log_.clear();
  seal_as(version);
  const std::scoped_lock lock(mutex_);
  version_ = version;
}

void OuterOptimizer::on_commit(const std::optional<Update>& update) {
  // Beyond the size of the state itself, sending the state is cheaper.
  if (update) log_.append(*update, (anchor_.size() + momentum_.size()) / sharers()->size());
}

std::shared_ptr<Mode> OuterOptimizer::blank() const {
  auto fresh = std::make_shared<OuterOptimizer>(model(), sharers(), residual_);
  fresh->base_ = this;
  return fresh;
}

std::optional<Buffer> OuterOptimizer::complete() {
  if (base_->has_residual()) use_residual();
  base_ = nullptr;
  return std::nullopt;
}

std::optional<Donation> OuterOptimizer::donate(const Tiling& tiling, const Chunk& chunk, Id have,
                                               Id committed, BufferPool& pool) {
  if (auto updates = log_.since(have, tiling, chunk, max_state_bytes(chunk.count), pool)) {
    return Donation{FrameType::updates, committed, std::move(*updates)};
  }
  // An outer step can take seconds, and the data thread must not wait for it.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || half_stepped_) return std::nullopt;
  return Donation{FrameType::state, version_, pass_on(tiling, chunk, pool)};
}

Buffer OuterOptimizer::pass_on(const Tiling& tiling, const Chunk& chunk, BufferPool& pool) const {
  const std::span<float> values = scratch_floats(2 * chunk.count);
  for_each_segment(tiling, chunk, [&](size_t in_chunk, size_t at, size_t count) {
    std::copy_n(&anchor_.floats()[at], count, &values[in_chunk]);
    std::copy_n(&momentum_.floats()[at], count, &values[chunk.count + in_chunk]);
  });
  return pack_state(values, pool);
}

double OuterOptimizer::update_bytes(const Chunk& chunk, CodecId codec) const {
  return static_cast<double>(sizeof(UpdateHeader) + max_encoded_bytes(chunk, codec_of(codec)));
}

bool OuterOptimizer::fits(const Chunk& chunk, FrameType type, size_t length) const {
  return type == FrameType::state
             ? is_packed_state(chunk.count, length)
             : type == FrameType::updates && length <= max_state_bytes(chunk.count);
}

void OuterOptimizer::take(const Tiling& tiling, const Chunk& chunk, const Donation& donation,
                          bool first) {
  if (donation.type == FrameType::state) {
    const std::span<float> in = scratch_floats(2 * chunk.count);
    unpack_state(donation.bytes.bytes(), in);
    return for_each_segment(tiling, chunk, [&](size_t in_chunk, size_t at, size_t count) {
      std::copy_n(&in[in_chunk], count, &anchor_.floats()[at]);
      std::copy_n(&in[chunk.count + in_chunk], count, &momentum_.floats()[at]);
    });
  }
  const std::vector<LoggedStep> steps = read_steps(chunk, donation.bytes.bytes());
  if (first) {
    for_each_segment(tiling, chunk, [&](size_t /*in_chunk*/, size_t at, size_t count) {
      std::copy_n(&base_->anchor_.floats()[at], count, &anchor_.floats()[at]);
      std::copy_n(&base_->momentum_.floats()[at], count, &momentum_.floats()[at]);
    });
  }
  for (const LoggedStep& logged : steps) step(tiling, chunk, logged, {}, {});
}

}  // namespace zeroband
