#include "diloco/local_model.h"

namespace zeroband {

LocalModel::LocalModel(Offer whole, uint32_t own_rank)
    : offer(std::move(whole)), rank(own_rank), offsets{0} {
  validate(offer.model, offer.layout);
  layout_id = identify(offer.model, offer.layout);
  shards = shards_of(offer.layout, rank);
  for (const Shard& shard : shards) {
    offsets.push_back(offsets.back() + static_cast<size_t>(shard.box.volume()));
  }
}

Id digest_box(std::span<const float> values, const Box& box, std::span<const int64_t> shape) {
  Id sum = 0;
  for (const Segment& segment : segments_of(box, 0, values.size(), box, shape)) {
    sum += digest(values.subspan(segment.in_piece, segment.count), segment.in_parameter);
  }
  return sum;
}

}  // namespace zeroband
