#include "diloco/gradient_mean.h"

#include <utility>

#include "kernels/outer_step.h"

namespace zeroband {
namespace {

// Weights and optimizer state, for each value of a full chunk.
constexpr size_t kMaxPartBytes = 64 * kChunkValues;

}  // namespace

GradientMean::GradientMean(std::shared_ptr<const LocalModel> model,
                           std::shared_ptr<Sharers> sharers)
    : Mode(std::move(model), std::move(sharers)) {
  const std::vector<uint32_t>& numbers = this->model()->offer.twins;
  const uint32_t own = this->model()->rank;
  for (uint32_t rank = 0; rank < numbers.size(); ++rank) {
    if (numbers[rank] == numbers.at(own)) twins_.push_back(rank);
  }
  if (twins_.empty()) twins_ = {own};
}

double GradientMean::read(const Segment& segment, const ShardArray& given, float scale,
                          std::span<float> out) const {
  return pseudo_gradient(nullptr, given.at(segment), given.dtype, scale, out);
}

void GradientMean::preview(const Update& update, const ShardArrays& /*given*/,
                           const ShardArrays& out) const {
  const auto write = [&](const Segment& segment, std::span<const float> mean) {
    const ShardArray& gradient = out.at(segment.shard);
    if (gradient.data != nullptr) narrow(mean, gradient.dtype, gradient.at(segment));
  };
  if (out.empty()) return;
  for_each_result(update, [&](const Chunk& chunk, const std::byte* result) {
    for_each_decoded(*update.tiling, chunk, codec_of(update.plan.codec_down), result, write);
  });
}

std::optional<Buffer> GradientMean::complete() {
  size_t size = 0;
  for (const auto& [id, part] : parts_) size += part.size();
  snapshot_ = Buffer::allocate(size);
  // Each part goes as soon as it is copied, so that the snapshot is never held twice.
  for (std::byte* next = snapshot_->data(); !parts_.empty(); parts_.erase(parts_.begin())) {
    next = std::ranges::copy(parts_.begin()->second.bytes(), next).out;
  }
  return snapshot_;
}

Buffer GradientMean::part_for(const Tiling& tiling, const Chunk& chunk) const {
  const Buffer& whole = snapshot_.value();
  const auto index = static_cast<size_t>(&chunk - tiling.chunks().data());
  const size_t begin = whole.size() * index / tiling.chunks().size();
  const size_t end = whole.size() * (index + 1) / tiling.chunks().size();
  return whole.slice(begin, end - begin);
}

std::optional<Donation> GradientMean::donate(const Tiling& tiling, const Chunk& chunk, Id /*have*/,
                                             Id committed, BufferPool& /*pool*/) {
  if (!snapshot_) return std::nullopt;
  return Donation{FrameType::state, committed, part_for(tiling, chunk)};
}

Buffer GradientMean::pass_on(const Tiling& /*tiling*/, const Chunk& chunk,
                             BufferPool& /*pool*/) const {
  return parts_.at(chunk.id);
}

bool GradientMean::fits(const Chunk& /*chunk*/, FrameType type, size_t length) const {
  return type == FrameType::state && length <= kMaxPartBytes;
}

void GradientMean::take(const Tiling& /*tiling*/, const Chunk& chunk, const Donation& donation,
                        bool /*first*/) {
  parts_[chunk.id] = donation.bytes;
}

}  // namespace zeroband
