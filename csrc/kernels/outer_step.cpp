#include "kernels/outer_step.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

namespace zeroband {
namespace {

template <class T>
ZEROBAND_INLINE void subtract(const float* __restrict anchor, const T* __restrict weights,
                              float* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = anchor[i] - static_cast<float>(weights[i]);
}

template <class From, class To>
ZEROBAND_INLINE void convert(const From* __restrict in, To* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<To>(in[i]);
}

ZEROBAND_INLINE double sum_of_squares(std::span<const float> values) {
  std::array<float, 32> lanes{};  // Separate sums, because the compiler may not reorder one.
  size_t i = 0;
  for (; i + lanes.size() <= values.size(); i += lanes.size()) {
    for (size_t j = 0; j < lanes.size(); ++j) lanes[j] += values[i + j] * values[i + j];
  }
  for (; i < values.size(); ++i) lanes[0] += values[i] * values[i];
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

template <class Value>
ZEROBAND_INLINE void nesterov(Value& anchor, Value& momentum, const Value& update,
                              OuterRates rates) {
  momentum = (rates.momentum * momentum) + update;
  anchor -= rates.lr * (update + (rates.momentum * momentum));
}

template <class T, bool kWrite = true>
ZEROBAND_INLINE void step(T* __restrict weights, float* __restrict anchor,
                          float* __restrict momentum, const float* __restrict update, size_t count,
                          OuterRates rates) {
  for (size_t i = 0; i < count; ++i) {
    nesterov(anchor[i], momentum[i], update[i], rates);
    if constexpr (kWrite) weights[i] = static_cast<T>(anchor[i]);
  }
}

// Writes the weights past the cache: an ordinary store first reads the line that it replaces.
ZEROBAND_INLINE void stream_step(float* weights, float* anchor, float* momentum,
                                 const float* update, size_t count, OuterRates rates) {
  size_t i = 0;
#ifdef __SSE__
  using Line = float __attribute__((vector_size(64)));
  constexpr size_t kLine = sizeof(Line) / sizeof(float);
  i = std::min(count, -std::bit_cast<uintptr_t>(weights) % sizeof(Line) / sizeof(float));
  step(weights, anchor, momentum, update, i, rates);
  for (; i + kLine <= count; i += kLine) {
    Line moved;
    Line velocity;
    Line change;
    std::memcpy(&moved, anchor + i, sizeof(Line));
    std::memcpy(&velocity, momentum + i, sizeof(Line));
    std::memcpy(&change, update + i, sizeof(Line));
    nesterov(moved, velocity, change, rates);
    std::memcpy(momentum + i, &velocity, sizeof(Line));
    std::memcpy(anchor + i, &moved, sizeof(Line));
    for (size_t j = i; j < i + kLine; j += 4) _mm_stream_ps(weights + j, _mm_loadu_ps(anchor + j));
  }
  _mm_sfence();
#endif
  step(weights + i, anchor + i, momentum + i, update + i, count - i, rates);
}

template <class T>
ZEROBAND_INLINE void shift_as(void* weights, std::span<const float> anchor, const void* sent) {
  T* __restrict now = static_cast<T*>(weights);
  const T* __restrict then = static_cast<const T*>(sent);
  for (size_t i = 0; i < anchor.size(); ++i) {
    now[i] = static_cast<T>(static_cast<float>(now[i]) + (anchor[i] - static_cast<float>(then[i])));
  }
}

}  // namespace

ZEROBAND_VECTORISED double pseudo_gradient(const float* anchor, const void* weights, DType dtype,
                                           float scale, std::span<float> out) {
  if (anchor == nullptr) {
    widen(weights, dtype, out);
  } else if (dtype == DType::bfloat16) {
    subtract(anchor, static_cast<const BFloat16*>(weights), out.data(), out.size());
  } else if (dtype == DType::float16) {
    subtract(anchor, static_cast<const Float16*>(weights), out.data(), out.size());
  } else {
    subtract(anchor, static_cast<const float*>(weights), out.data(), out.size());
  }
  const double squares = sum_of_squares(out);
  if (scale != 1) {
    for (float& value : out) value *= scale;
  }
  return squares;
}

ZEROBAND_VECTORISED void outer_step(void* weights, DType dtype, float* anchor, float* momentum,
                                    std::span<const float> update, OuterRates rates) {
  const size_t count = update.size();
  if (weights == nullptr) {
    step<float, false>(nullptr, anchor, momentum, update.data(), count, rates);
  } else if (dtype == DType::bfloat16) {
    step(static_cast<BFloat16*>(weights), anchor, momentum, update.data(), count, rates);
  } else if (dtype == DType::float16) {
    step(static_cast<Float16*>(weights), anchor, momentum, update.data(), count, rates);
  } else {
    stream_step(static_cast<float*>(weights), anchor, momentum, update.data(), count, rates);
  }
}

ZEROBAND_VECTORISED void shift(void* weights, DType dtype, std::span<const float> anchor,
                               const void* sent) {
  if (dtype == DType::bfloat16) {
    shift_as<BFloat16>(weights, anchor, sent);
  } else if (dtype == DType::float16) {
    shift_as<Float16>(weights, anchor, sent);
  } else {
    shift_as<float>(weights, anchor, sent);
  }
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
