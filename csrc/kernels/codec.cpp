#include "kernels/codec.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/floats.h"

namespace zeroband {
namespace {

constexpr size_t padded(size_t bytes) { return (bytes + 3) / 4 * 4; }

constexpr size_t block_bytes(Codec codec, size_t count) {
  return count == 0 ? 0 : sizeof(float) + padded(codec == Codec::int8 ? count : (count + 1) / 2);
}

// Writes the block's levels in [-top, top] and returns its scale.
ZEROBAND_INLINE float quantise(const float* __restrict values, size_t count, float top,
                               int8_t* __restrict levels) {
  uint32_t peak_bits = 0;  // As integers, NaN is the largest magnitude and so is not lost.
  for (size_t i = 0; i < count; ++i) {
    peak_bits = std::max(peak_bits, bits_of(values[i]) & kMagnitudeBits);
  }
  const float peak = float_of(peak_bits);
  const float inverse = peak > 0x1p-119F ? top / peak : 0.0F;  // Below that it would overflow.
  // Floats next to 1.5 * 2^23 are one apart: the addition leaves the rounded level in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  for (size_t i = 0; i < count; ++i) {
    levels[i] = static_cast<int8_t>(bits_of((values[i] * inverse) + kRounder));
  }
  return peak / top;
}

ZEROBAND_INLINE void encode_block(Codec codec, const float* values, size_t count, std::byte* out) {
  std::memset(out + block_bytes(codec, count) - 4, 0, 4);
  auto* __restrict body = reinterpret_cast<int8_t*>(out + sizeof(float));
  float scale = 0;
  if (codec == Codec::int8) {
    scale = quantise(values, count, 127, body);
  } else {
    std::array<int8_t, kBlockValues> levels{};
    scale = quantise(values, count, 7, levels.data());
    const size_t half = (count + 1) / 2;  // Byte i holds levels i and half + i.
    for (size_t i = 0; i < half; ++i) {
      body[i] = static_cast<int8_t>((levels[i] & 0xf) | (levels[half + i] * 16));
    }
  }
  std::memcpy(out, &scale, sizeof(float));
}

// Calls emit(index, value) for each decoded value.
template <class Emit>
ZEROBAND_INLINE void for_each_decoded(Codec codec, const std::byte* in, size_t count, Emit emit) {
  if (codec == Codec::fp32) {
    const auto* __restrict values = reinterpret_cast<const float*>(in);
    for (size_t i = 0; i < count; ++i) emit(i, values[i]);
    return;
  }
  if (codec == Codec::bf16) {
    const auto* __restrict values = reinterpret_cast<const BFloat16*>(in);
    for (size_t i = 0; i < count; ++i) emit(i, static_cast<float>(values[i]));
    return;
  }
  for (size_t first = 0; first < count; first += kBlockValues) {
    const size_t length = std::min(kBlockValues, count - first);
    float scale = 0;
    std::memcpy(&scale, in, sizeof(float));
    const auto* __restrict body = reinterpret_cast<const int8_t*>(in + sizeof(float));
    if (codec == Codec::int8) {
      for (size_t i = 0; i < length; ++i) emit(first + i, scale * static_cast<float>(body[i]));
    } else {
      const size_t half = (length + 1) / 2;
      for (size_t i = 0; i < half; ++i) {
        emit(first + i, scale * static_cast<float>(((body[i] & 0xf) ^ 8) - 8));
      }
      for (size_t i = 0; i < length - half; ++i) {
        emit(first + half + i, scale * static_cast<float>(body[i] >> 4));
      }
    }
    in += block_bytes(codec, length);
  }
}

}  // namespace

size_t encoded_bytes(Codec codec, size_t count) {
  if (codec == Codec::fp32) return 4 * count;
  if (codec == Codec::bf16) return padded(2 * count);
  return (count / kBlockValues * block_bytes(codec, kBlockValues)) +
         block_bytes(codec, count % kBlockValues);
}

ZEROBAND_VECTORISED void encode(Codec codec, std::span<const float> values, std::byte* out) {
  const size_t count = values.size();
  if (count == 0) return;
  if (codec == Codec::fp32) {
    std::memcpy(out, values.data(), values.size_bytes());
  } else if (codec == Codec::bf16) {
    auto* __restrict narrow = reinterpret_cast<BFloat16*>(out);
    for (size_t i = 0; i < count; ++i) narrow[i] = BFloat16(values[i]);
    if (count % 2 == 1) narrow[count] = BFloat16(0);
  } else {
    size_t first = 0;
    for (; first + kBlockValues <= count; first += kBlockValues) {
      encode_block(codec, &values[first], kBlockValues, out);
      out += block_bytes(codec, kBlockValues);
    }
    if (first < count) encode_block(codec, &values[first], count - first, out);
  }
}

ZEROBAND_VECTORISED void decode(Codec codec, const std::byte* in, std::span<float> values) {
  float* __restrict out = values.data();
  for_each_decoded(codec, in, values.size(), [out](size_t i, float value) { out[i] = value; });
}

ZEROBAND_VECTORISED void decode_add(Codec codec, const std::byte* in, float factor,
                                    std::span<float> sum) {
  float* __restrict out = sum.data();
  for_each_decoded(codec, in, sum.size(),
                   [out, factor](size_t i, float value) { out[i] += factor * value; });
}

}  // namespace zeroband
