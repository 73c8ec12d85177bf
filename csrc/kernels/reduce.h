// Element-wise reduction of equally long arrays, in the order given.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/floats.h"

namespace zeroband {

enum class ReduceOp : uint8_t { sum, min, max };

// out = reduce(inputs) / divisor. 16-bit floats accumulate in float32, integers wrap and their
// division truncates, and NaN wins a minimum or maximum. `out` may be one of the inputs.
void reduce(ReduceOp op, DType dtype, std::span<const std::byte* const> inputs, size_t count,
            uint64_t divisor, std::byte* out);

}  // namespace zeroband
