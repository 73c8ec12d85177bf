#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "kernels/floats.h"

namespace zeroband {

inline std::optional<DType> dtype_of(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
      return DType::float32;
    case c10::kBFloat16:
      return DType::bfloat16;
    case c10::kHalf:
      return DType::float16;
    case c10::kDouble:
      return DType::float64;
    case c10::kChar:
      return DType::int8;
    case c10::kByte:
      return DType::uint8;
    case c10::kShort:
      return DType::int16;
    case c10::kInt:
      return DType::int32;
    case c10::kLong:
      return DType::int64;
    case c10::kBool:
      return DType::boolean;
    default:
      return std::nullopt;
  }
}

}  // namespace zeroband
