#include "codec/two_bit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/floats.h"

namespace zeroband {
namespace {

using Block = std::array<float, kBlockValues>;
using Magnitudes = std::array<BFloat16, 2>;
constexpr uint32_t kLarge = 1;
constexpr uint32_t kNegative = 2;

// Byte i holds values i, quarter + i, 2 * quarter + i and 3 * quarter + i, from its low bits up.
constexpr size_t quarter_of(size_t count) { return (count + 3) / 4; }

constexpr size_t block_bytes(size_t count) {
  return count == 0 ? 0 : sizeof(Magnitudes) + padded(quarter_of(count));
}

// In a fixed order, which is the same for every vector width.
template <class Term>
ZEROBAND_INLINE float sum_over(const float* __restrict block, Term term) {
  std::array<float, 16> lanes{};
  for (size_t i = 0; i < kBlockValues; i += lanes.size()) {
    for (size_t j = 0; j < lanes.size(); ++j) lanes[j] += term(block[i + j]);
  }
  return std::accumulate(lanes.begin(), lanes.end(), 0.0F);
}

// `block` has kBlockValues values, and those from `count` on are zeros.
ZEROBAND_INLINE void encode_block(const float* __restrict block, size_t count, std::byte* out) {
  const auto total = static_cast<float>(count);
  const float edge = std::sqrt(sum_over(block, [](float value) { return value * value; }) / total);
  const auto kept = [edge](bool large, float value, float term) ZEROBAND_INLINE_LAMBDA {
    return float_of(pick((std::abs(value) > edge) == large, bits_of(term), 0));
  };
  const float many = sum_over(block, [&](float v) { return kept(true, v, 1); });
  const float large = sum_over(block, [&](float v) { return kept(true, v, std::abs(v)); });
  const float small = sum_over(block, [&](float v) { return kept(false, v, std::abs(v)); });
  const Magnitudes magnitudes{BFloat16(small / std::max(total - many, 1.0F)),
                              BFloat16(large / std::max(many, 1.0F))};
  std::memset(out + block_bytes(count) - 4, 0, 4);
  std::memcpy(out, &magnitudes, sizeof(magnitudes));
  auto* __restrict body = reinterpret_cast<uint8_t*>(out + sizeof(magnitudes));
  const size_t quarter = quarter_of(count);
  const auto code = [&](size_t i) ZEROBAND_INLINE_LAMBDA {
    return pick(std::abs(block[i]) > edge, kLarge, 0) | ((bits_of(block[i]) >> 31) * kNegative);
  };
  for (size_t i = 0; i < quarter; ++i) {
    body[i] = static_cast<uint8_t>(code(i) | code(quarter + i) << 2 | code((2 * quarter) + i) << 4 |
                                   code((3 * quarter) + i) << 6);
  }
}

// Calls emit(index, value) for each decoded value.
template <class Emit>
ZEROBAND_INLINE void for_each_decoded(const std::byte* in, size_t count, Emit emit) {
  for (size_t first = 0; first < count; first += kBlockValues) {
    const size_t length = std::min(kBlockValues, count - first);
    const size_t quarter = quarter_of(length);
    std::array<uint16_t, 2> halves{};
    std::memcpy(&halves, in, sizeof(halves));
    const uint32_t small = uint32_t{halves[0]} << 16;
    const uint32_t large = uint32_t{halves[1]} << 16;
    const auto* __restrict body = reinterpret_cast<const uint8_t*>(in + sizeof(halves));
    for (size_t part = 0; part * quarter < length; ++part) {
      const size_t end = std::min(quarter, length - (part * quarter));
      const auto shift = static_cast<uint32_t>(2 * part);
      for (size_t i = 0; i < end; ++i) {
        const uint32_t code = uint32_t{body[i]} >> shift;
        emit(first + (part * quarter) + i,
             float_of(pick((code & kLarge) != 0, large, small) | (code & kNegative) << 30));
      }
    }
    in += block_bytes(length);
  }
}

ZEROBAND_VECTORISED void encode_blocks(std::span<const float> values, std::byte* out) {
  for (; values.size() >= kBlockValues; values = values.subspan(kBlockValues)) {
    encode_block(values.data(), kBlockValues, out);
    out += block_bytes(kBlockValues);
  }
  if (values.empty()) return;
  Block last{};
  std::ranges::copy(values, last.begin());
  encode_block(last.data(), values.size(), out);
}

ZEROBAND_VECTORISED void decode_blocks(const std::byte* in, std::span<float> values) {
  float* __restrict out = values.data();
  for_each_decoded(in, values.size(), [out](size_t i, float value) { out[i] = value; });
}

ZEROBAND_VECTORISED void add_blocks(const std::byte* in, float factor, std::span<float> sum) {
  float* __restrict out = sum.data();
  for_each_decoded(in, sum.size(),
                   [out, factor](size_t i, float value) { out[i] += factor * value; });
}

class TwoBit final : public Codec {
 public:
  [[nodiscard]] CodecId id() const override { return CodecId::int2; }
  [[nodiscard]] std::string_view name() const override { return "int2"; }
  [[nodiscard]] size_t max_bytes(size_t count) const override {
    return (count / kBlockValues * block_bytes(kBlockValues)) + block_bytes(count % kBlockValues);
  }

  size_t encode(std::span<const float> values, std::byte* out) const override {
    encode_blocks(values, out);
    return max_bytes(values.size());
  }
  size_t decode(const std::byte* in, std::span<float> values) const override {
    decode_blocks(in, values);
    return max_bytes(values.size());
  }
  size_t decode_add(const std::byte* in, float factor, std::span<float> sum) const override {
    add_blocks(in, factor, sum);
    return max_bytes(sum.size());
  }
};

}  // namespace

// Never destroyed: a thread may still be encoding while the process exits.
const Codec& int2_codec() {
  static const Codec& codec = *new TwoBit();
  return codec;
}

}  // namespace zeroband
