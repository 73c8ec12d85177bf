#include "codec/dense.h"

#include <algorithm>

#include "kernels/outer_step.h"

namespace zeroband {
namespace {

template <class T>
ZEROBAND_INLINE void add_as(const std::byte* in, float factor, std::span<float> sum) {
  const auto* __restrict values = reinterpret_cast<const T*>(in);
  float* __restrict out = sum.data();
  for (size_t i = 0; i < sum.size(); ++i) out[i] += factor * static_cast<float>(values[i]);
}

ZEROBAND_VECTORISED void add(DType dtype, const std::byte* in, float factor, std::span<float> sum) {
  dtype == DType::float32 ? add_as<float>(in, factor, sum) : add_as<BFloat16>(in, factor, sum);
}

class Dense final : public Codec {
 public:
  Dense(CodecId id, std::string_view name, DType dtype) : id_(id), name_(name), dtype_(dtype) {}

  [[nodiscard]] CodecId id() const override { return id_; }
  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] size_t max_bytes(size_t count) const override {
    return padded(count * element_bytes(dtype_));
  }

  size_t encode(std::span<const float> values, std::byte* out) const override {
    const size_t length = max_bytes(values.size());
    narrow(values, dtype_, out);
    std::fill(out + (values.size() * element_bytes(dtype_)), out + length, std::byte{0});
    return length;
  }
  size_t decode(const std::byte* in, std::span<float> values) const override {
    widen(in, dtype_, values);
    return max_bytes(values.size());
  }
  size_t decode_add(const std::byte* in, float factor, std::span<float> sum) const override {
    add(dtype_, in, factor, sum);
    return max_bytes(sum.size());
  }

 private:
  CodecId id_;
  std::string_view name_;
  DType dtype_;
};

}  // namespace

// Never destroyed: a thread may still be encoding while the process exits.
const Codec& fp32_codec() {
  static const Codec& codec = *new Dense(CodecId::fp32, "fp32", DType::float32);
  return codec;
}

const Codec& bf16_codec() {
  static const Codec& codec = *new Dense(CodecId::bf16, "bf16", DType::bfloat16);
  return codec;
}

}  // namespace zeroband
