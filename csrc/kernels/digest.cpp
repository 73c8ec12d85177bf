#include "kernels/digest.h"

#include "kernels/floats.h"

namespace zeroband {

ZEROBAND_VECTORISED uint64_t digest(std::span<const float> values, uint64_t position) {
  constexpr uint32_t kStride = 0x9e3779b1;
  uint64_t sum = 0;
  uint32_t key = static_cast<uint32_t>(position) * kStride;
  for (const float value : values) {
    // Each step is one-to-one, so a change to a single value always shows.
    uint32_t hash = bits_of(value) ^ key;
    hash = (hash ^ (hash >> 16)) * 0x7feb352d;
    hash = (hash ^ (hash >> 15)) * 0x846ca68b;
    sum += hash ^ (hash >> 16);
    key += kStride;
  }
  return sum;
}

}  // namespace zeroband
