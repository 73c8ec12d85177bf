#include "kernels/digest.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/floats.h"
#include "kernels/prefetch.h"

namespace zeroband {
namespace {

constexpr uint32_t kStride = 0x9e3779b1;
constexpr uint32_t kLanes = 32;
// The sum of this many 16-bit numbers fits in 32 bits.
constexpr size_t kBatchValues = size_t{1} << 16;

// Sums are kept in 32 bits, of which a vector holds twice as many as of 64. What `wrapped` loses is
// restored from the sum of the hashes' upper halves.
ZEROBAND_INLINE void add_hash(float value, uint32_t key, uint32_t& wrapped, uint32_t& upper) {
  // Each step is one-to-one, so a change to a single value always shows.
  uint32_t hash = bits_of(value) ^ key;
  hash = (hash ^ (hash >> 16)) * 0x7feb352d;
  hash = (hash ^ (hash >> 15)) * 0x846ca68b;
  wrapped += hash ^ (hash >> 16);
  upper += hash >> 16;
}

ZEROBAND_INLINE uint64_t digest_batch(const float* values, size_t count, uint32_t key) {
  std::array<uint32_t, kLanes> wrapped_lanes{};
  std::array<uint32_t, kLanes> upper_lanes{};
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes, key += kLanes * kStride) {
    prefetch_next_block<kLanes>(values + i);
    for (uint32_t j = 0; j < kLanes; ++j) {
      add_hash(values[i + j], key + (j * kStride), wrapped_lanes[j], upper_lanes[j]);
    }
  }
  uint32_t wrapped = std::accumulate(wrapped_lanes.begin(), wrapped_lanes.end(), 0U);
  uint32_t upper = std::accumulate(upper_lanes.begin(), upper_lanes.end(), 0U);
  for (; i < count; ++i, key += kStride) add_hash(values[i], key, wrapped, upper);
  const uint32_t lower = wrapped - (upper << 16);
  return (uint64_t{upper} << 16) + lower;
}

}  // namespace

ZEROBAND_VECTORISED uint64_t digest(std::span<const float> values, uint64_t position) {
  uint64_t sum = 0;
  for (size_t first = 0; first < values.size(); first += kBatchValues) {
    sum += digest_batch(values.data() + first, std::min(kBatchValues, values.size() - first),
                        static_cast<uint32_t>(position + first) * kStride);
  }
  return sum;
}

}  // namespace zeroband
