// Element types, and branch-free conversions that compilers can vectorise.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"

namespace zeroband {

enum class DType : uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  int8,
  uint8,
  int16,
  int32,
  int64,
  boolean
};

ZEROBAND_INLINE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
ZEROBAND_INLINE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// A mask, not `?:`, which GCC leaves as a branch when an operand involves floating point.
ZEROBAND_INLINE uint32_t pick(bool first, uint32_t a, uint32_t b) {
  const uint32_t mask = 0U - static_cast<uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

constexpr uint32_t kMagnitudeBits = 0x7fffffff;
constexpr uint32_t kInfinityBits = 0x7f800000;

struct BFloat16 {
  uint16_t bits;

  ZEROBAND_INLINE explicit BFloat16(float value) {
    const uint32_t wide = bits_of(value);
    const uint32_t nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    bits =
        static_cast<uint16_t>(pick((wide & kMagnitudeBits) > kInfinityBits, 0x7fc0, nearest_even));
  }
  ZEROBAND_INLINE explicit operator float() const { return float_of(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  ZEROBAND_INLINE explicit Float16(float value) {
    const uint32_t wide = bits_of(value) & kMagnitudeBits;
    // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are: the addition rounds.
    const uint32_t subnormal = bits_of(float_of(wide) + 0.5F) - bits_of(0.5F);
    const uint32_t normal = (wide - kBiasGap + 0xfff + ((wide >> 13) & 1)) >> 13;
    uint32_t narrow = pick(wide < bits_of(0x1p-14F), subnormal, normal);
    narrow = pick(wide >= bits_of(65520.0F), 0x7c00, narrow);
    narrow = pick(wide > kInfinityBits, 0x7e00, narrow);
    bits = static_cast<uint16_t>(narrow | ((bits_of(value) >> 16) & 0x8000));
  }
  ZEROBAND_INLINE explicit operator float() const {
    const uint32_t narrow = bits & 0x7fffU;
    const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int32_t>(narrow)) * 0x1p-24F);
    uint32_t wide = pick(narrow < 0x400, subnormal, (narrow << 13) + kBiasGap);
    wide = pick(narrow >= 0x7c00, (narrow << 13) | kInfinityBits, wide);
    return float_of(wide | ((bits & 0x8000U) << 16));
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
};

constexpr size_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::bfloat16:
    case DType::float16:
    case DType::int16:
      return 2;
    default:
      return 1;
  }
}

// Whether float32 holds every value of the type, as anchors and codecs need.
constexpr bool fits_float32(DType dtype) { return dtype <= DType::float16; }

}  // namespace zeroband
