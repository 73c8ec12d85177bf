// Loops over arrays that are far larger than the cache.
//
// The processor's own prefetcher starts again at each page, and falls behind a loop over several
// arrays. So a kernel takes its values in small groups, and asks for each array's memory ahead.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"

namespace zeroband {

constexpr size_t kLineBytes = 64;
// A line of the narrowest type. A loop of this fixed length becomes whole vectors in every clone.
constexpr size_t kGroupValues = 64;

// The address may be past the end of the array. That does no harm, and it helps a caller that goes
// through a longer array block by block.
template <int kLocality>
ZEROBAND_INLINE void prefetch_bytes(const void* base, size_t first, size_t count) {
  for (size_t offset = 0; offset < count; offset += kLineBytes) {
    const uintptr_t address = std::bit_cast<uintptr_t>(base) + first + offset;
    __builtin_prefetch(std::bit_cast<const void*>(address), 0, kLocality);
  }
}

// Asks for `kCount` values a little after `at`, in the first-level cache.
template <size_t kCount = kGroupValues, class T>
ZEROBAND_INLINE void prefetch_ahead(const T* at) {
  prefetch_bytes<3>(at, 1024, kCount * sizeof(T));
}

// The same for a block of 4,096 floats later, in the second level. A kernel that is bound by its
// arithmetic thereby keeps the memory busy for the kernels that will run on that block.
template <size_t kCount>
ZEROBAND_INLINE void prefetch_next_block(const float* at) {
  prefetch_bytes<2>(at, 4096 * sizeof(float), kCount * sizeof(float));
}

// Calls body(first, length) for each group of `count` values, and prefetches `arrays`.
// `body` must be marked ZEROBAND_INLINE_LAMBDA.
template <class Body, class... T>
ZEROBAND_INLINE void for_each_group(size_t count, Body body, const T*... arrays) {
  size_t first = 0;
  for (; first + kGroupValues <= count; first += kGroupValues) {
    (prefetch_ahead(arrays + first), ...);
    body(first, kGroupValues);
  }
  if (first < count) body(first, count % kGroupValues);
}

}  // namespace zeroband
