#include "codec/block_quantised.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/floats.h"

namespace zeroband {
namespace {

constexpr size_t block_bytes(CodecId codec, size_t count) {
  return count == 0 ? 0 : sizeof(float) + padded(codec == CodecId::int8 ? count : (count + 1) / 2);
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

ZEROBAND_INLINE void encode_block(CodecId codec, const float* values, size_t count,
                                  std::byte* out) {
  std::memset(out + block_bytes(codec, count) - 4, 0, 4);
  auto* __restrict body = reinterpret_cast<int8_t*>(out + sizeof(float));
  float scale = 0;
  if (codec == CodecId::int8) {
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
ZEROBAND_INLINE void for_each_decoded(CodecId codec, const std::byte* in, size_t count, Emit emit) {
  for (size_t first = 0; first < count; first += kBlockValues) {
    const size_t length = std::min(kBlockValues, count - first);
    float scale = 0;
    std::memcpy(&scale, in, sizeof(float));
    const auto* __restrict body = reinterpret_cast<const int8_t*>(in + sizeof(float));
    if (codec == CodecId::int8) {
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

ZEROBAND_VECTORISED void encode_blocks(CodecId codec, std::span<const float> values,
                                       std::byte* out) {
  const size_t count = values.size();
  size_t first = 0;
  for (; first + kBlockValues <= count; first += kBlockValues) {
    encode_block(codec, &values[first], kBlockValues, out);
    out += block_bytes(codec, kBlockValues);
  }
  if (first < count) encode_block(codec, &values[first], count - first, out);
}

ZEROBAND_VECTORISED void decode_blocks(CodecId codec, const std::byte* in,
                                       std::span<float> values) {
  float* __restrict out = values.data();
  for_each_decoded(codec, in, values.size(), [out](size_t i, float value) { out[i] = value; });
}

ZEROBAND_VECTORISED void add_blocks(CodecId codec, const std::byte* in, float factor,
                                    std::span<float> sum) {
  float* __restrict out = sum.data();
  for_each_decoded(codec, in, sum.size(),
                   [out, factor](size_t i, float value) { out[i] += factor * value; });
}

class BlockQuantised final : public Codec {
 public:
  BlockQuantised(CodecId id, std::string_view name) : id_(id), name_(name) {}

  [[nodiscard]] CodecId id() const override { return id_; }
  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] size_t max_bytes(size_t count) const override {
    return (count / kBlockValues * block_bytes(id_, kBlockValues)) +
           block_bytes(id_, count % kBlockValues);
  }

  size_t encode(std::span<const float> values, std::byte* out) const override {
    encode_blocks(id_, values, out);
    return max_bytes(values.size());
  }
  size_t decode(const std::byte* in, std::span<float> values) const override {
    decode_blocks(id_, in, values);
    return max_bytes(values.size());
  }
  size_t decode_add(const std::byte* in, float factor, std::span<float> sum) const override {
    add_blocks(id_, in, factor, sum);
    return max_bytes(sum.size());
  }

 private:
  CodecId id_;
  std::string_view name_;
};

}  // namespace

// Never destroyed: a thread may still be encoding while the process exits.
const Codec& int8_codec() {
  static const Codec& codec = *new BlockQuantised(CodecId::int8, "int8");
  return codec;
}

const Codec& int4_codec() {
  static const Codec& codec = *new BlockQuantised(CodecId::int4, "int4");
  return codec;
}

}  // namespace zeroband
