// What one rank holds of the model.
#pragma once

#include "kernels/floats.h"
#include "layout/tiling.h"
#include "protocol/control.h"

namespace zeroband {

struct LocalModel {
  // Throws std::invalid_argument unless the offer's layout covers its model.
  LocalModel(Offer whole, uint32_t own_rank);

  // Where a segment lies in an array of this rank's values, such as the anchor.
  [[nodiscard]] size_t offset_of(const Segment& segment) const {
    return offsets[segment.shard] + segment.in_shard;
  }
  [[nodiscard]] size_t values() const { return offsets.back(); }

  Offer offer;
  uint32_t rank;
  Id layout_id;
  std::vector<Shard> shards;
  std::vector<size_t> offsets;  // Of each shard, and then the total.
};

// The script's values of one shard, in host memory. Null outside the round's fragment.
struct ShardArray {
  std::byte* data = nullptr;
  DType dtype = DType::float32;

  [[nodiscard]] std::byte* at(const Segment& segment) const {
    return data == nullptr ? nullptr : data + (segment.in_shard * element_bytes(dtype));
  }
};
// One for each shard of a LocalModel, or none at all.
using ShardArrays = std::vector<ShardArray>;

// The digest of a box of a tensor. Those of boxes that cover the tensor add up to one value.
Id digest_box(std::span<const float> values, const Box& box, std::span<const int64_t> shape);

}  // namespace zeroband
