#include "kernels/outer_step.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "kernels/prefetch.h"

namespace zeroband {
namespace {

template <class T>
ZEROBAND_INLINE void subtract(const float* __restrict anchor, const T* __restrict weights,
                              float* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = anchor[i] - static_cast<float>(weights[i]);
}

template <class From, class To>
ZEROBAND_INLINE void convert_group(const From* __restrict in, To* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<To>(in[i]);
}

template <class From, class To>
ZEROBAND_INLINE void convert(const From* in, To* out, size_t count) {
  const auto body = [=](size_t first, size_t length)
                        ZEROBAND_INLINE_LAMBDA { convert_group(in + first, out + first, length); };
  for_each_group(count, body, in, out);
}

// Separate sums, because the compiler may not reorder one.
using Squares = std::array<float, 32>;

ZEROBAND_INLINE void add_squares(const float* __restrict values, size_t count, Squares& lanes) {
  size_t i = 0;
  for (; i + lanes.size() <= count; i += lanes.size()) {
    for (size_t j = 0; j < lanes.size(); ++j) lanes[j] += values[i + j] * values[i + j];
  }
  for (; i < count; ++i) lanes[0] += values[i] * values[i];
}

template <class T>
ZEROBAND_INLINE double pseudo_gradient_of(const float* anchor, const T* weights, float scale,
                                          std::span<float> out) {
  Squares lanes{};
  const auto body = [&](size_t first, size_t length) ZEROBAND_INLINE_LAMBDA {
    float* values = out.data() + first;
    if (anchor == nullptr) {
      convert_group(weights + first, values, length);
    } else {
      prefetch_ahead(anchor + first);
      subtract(anchor + first, weights + first, values, length);
    }
    add_squares(values, length, lanes);
    if (scale == 1) return;
    for (size_t i = 0; i < length; ++i) values[i] *= scale;
  };
  for_each_group(out.size(), body, weights);
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

template <class Value>
ZEROBAND_INLINE void nesterov(Value& anchor, Value& momentum, const Value& update,
                              OuterRates rates) {
  momentum = (rates.momentum * momentum) + update;
  anchor -= rates.lr * (update + (rates.momentum * momentum));
}

ZEROBAND_INLINE void step_group(float* __restrict anchor, float* __restrict momentum,
                                const float* __restrict update, size_t count, OuterRates rates) {
  for (size_t i = 0; i < count; ++i) nesterov(anchor[i], momentum[i], update[i], rates);
}

template <class T>
ZEROBAND_INLINE void step(T* weights, float* anchor, float* momentum, const float* update,
                          size_t count, OuterRates rates) {
  const auto body = [=](size_t first, size_t length) ZEROBAND_INLINE_LAMBDA {
    step_group(anchor + first, momentum + first, update + first, length, rates);
    if (weights == nullptr) return;
    prefetch_ahead(weights + first);
    convert_group(anchor + first, weights + first, length);
  };
  for_each_group(count, body, anchor, momentum, update);
}

#ifdef __x86_64__
// Steps whole cache lines of weights, and writes them past the cache: an ordinary store first reads
// the line that it replaces.
//
// A line stays in registers until its two halves are stored back to back. Large arrays tend to lie
// at the same offset in their pages, where a load waits for a store to any of them. The width is
// fixed, because a clone would keep a vector that is wider than its registers on the stack.
__attribute__((target("avx"))) void stream_lines(float* weights, float* anchor, float* momentum,
                                                 const float* update, size_t count,
                                                 OuterRates rates) {
  constexpr size_t kHalf = sizeof(__m256) / sizeof(float);
  for (size_t low = 0, high = kHalf; low < count; low += 2 * kHalf, high += 2 * kHalf) {
    prefetch_ahead<1>(anchor + low);
    prefetch_ahead<1>(momentum + low);
    prefetch_ahead<1>(update + low);
    __m256 anchor_low = _mm256_loadu_ps(anchor + low);
    __m256 anchor_high = _mm256_loadu_ps(anchor + high);
    __m256 momentum_low = _mm256_loadu_ps(momentum + low);
    __m256 momentum_high = _mm256_loadu_ps(momentum + high);
    nesterov(anchor_low, momentum_low, _mm256_loadu_ps(update + low), rates);
    nesterov(anchor_high, momentum_high, _mm256_loadu_ps(update + high), rates);
    _mm256_storeu_ps(momentum + low, momentum_low);
    _mm256_storeu_ps(momentum + high, momentum_high);
    _mm256_storeu_ps(anchor + low, anchor_low);
    _mm256_storeu_ps(anchor + high, anchor_high);
    _mm256_stream_ps(weights + low, anchor_low);
    _mm256_stream_ps(weights + high, anchor_high);
  }
  _mm_sfence();  // Or another thread could see these stores late.
}
#endif

ZEROBAND_INLINE void step_float32(float* weights, float* anchor, float* momentum,
                                  const float* update, size_t count, OuterRates rates) {
  size_t done = 0;
#ifdef __x86_64__
  // The fence waits for memory, which costs a shorter array more than streaming saves.
  constexpr size_t kLeastToStream = 2048;
  constexpr size_t kLine = kLineBytes / sizeof(float);
  if (weights != nullptr && count >= kLeastToStream && __builtin_cpu_supports("avx")) {
    const size_t head = -std::bit_cast<uintptr_t>(weights) % kLineBytes / sizeof(float);
    const size_t lines = (count - head) / kLine * kLine;
    step(weights, anchor, momentum, update, head, rates);
    stream_lines(weights + head, anchor + head, momentum + head, update + head, lines, rates);
    done = head + lines;
  }
#endif
  step(weights + done, anchor + done, momentum + done, update + done, count - done, rates);
}

}  // namespace

ZEROBAND_VECTORISED double pseudo_gradient(const float* anchor, const void* weights, DType dtype,
                                           float scale, std::span<float> out) {
  if (dtype == DType::bfloat16) {
    return pseudo_gradient_of(anchor, static_cast<const BFloat16*>(weights), scale, out);
  }
  if (dtype == DType::float16) {
    return pseudo_gradient_of(anchor, static_cast<const Float16*>(weights), scale, out);
  }
  return pseudo_gradient_of(anchor, static_cast<const float*>(weights), scale, out);
}

ZEROBAND_VECTORISED void outer_step(void* weights, DType dtype, float* anchor, float* momentum,
                                    std::span<const float> update, OuterRates rates) {
  const size_t count = update.size();
  if (dtype == DType::bfloat16) {
    step(static_cast<BFloat16*>(weights), anchor, momentum, update.data(), count, rates);
  } else if (dtype == DType::float16) {
    step(static_cast<Float16*>(weights), anchor, momentum, update.data(), count, rates);
  } else {
    step_float32(static_cast<float*>(weights), anchor, momentum, update.data(), count, rates);
  }
}

ZEROBAND_VECTORISED double sum_of_squares(std::span<const float> values) {
  Squares lanes{};
  add_squares(values.data(), values.size(), lanes);
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

ZEROBAND_VECTORISED void widen(const void* in, DType dtype, std::span<float> out) {
  if (dtype == DType::bfloat16) {
    convert(static_cast<const BFloat16*>(in), out.data(), out.size());
  } else if (dtype == DType::float16) {
    convert(static_cast<const Float16*>(in), out.data(), out.size());
  } else {
    std::copy_n(static_cast<const float*>(in), out.size(), out.data());
  }
}

ZEROBAND_VECTORISED void narrow(std::span<const float> in, DType dtype, void* out) {
  if (dtype == DType::bfloat16) {
    convert(in.data(), static_cast<BFloat16*>(out), in.size());
  } else if (dtype == DType::float16) {
    convert(in.data(), static_cast<Float16*>(out), in.size());
  } else {
    std::ranges::copy(in, static_cast<float*>(out));
  }
}

}  // namespace zeroband
