// A chunk's anchor and momentum on the wire, without loss.
//
// The anchor is bfloat16 if that is exact, and otherwise float32. The momentum follows as float32,
// unless it is all zeros. The length tells the four forms apart.
#pragma once

#include "base/buffer.h"

namespace zeroband {

constexpr size_t max_state_bytes(size_t count) { return 2 * count * sizeof(float); }
bool is_packed_state(size_t count, size_t length);

// `values` are the anchor, and then the momentum.
Buffer pack_state(std::span<const float> values, BufferPool& pool);
void unpack_state(std::span<const std::byte> packed, std::span<float> values);

}  // namespace zeroband
