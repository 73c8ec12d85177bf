#include "kernels/reduce.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "kernels/prefetch.h"

namespace zeroband {
namespace {

struct Task {
  ReduceOp op;
  std::span<const std::byte* const> inputs;
  size_t count;
  uint64_t divisor;
  std::byte* out;
};

template <class Wide>
ZEROBAND_INLINE Wide add(Wide a, Wide b) {
  if constexpr (std::is_integral_v<Wide>) {
    return static_cast<Wide>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  } else {
    return a + b;
  }
}

template <class T, class Wide>
ZEROBAND_INLINE void fold(ReduceOp op, const T* __restrict in, Wide* __restrict held,
                          size_t count) {
  if (op == ReduceOp::sum) {
    for (size_t i = 0; i < count; ++i) held[i] = add(held[i], static_cast<Wide>(in[i]));
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const auto value = static_cast<Wide>(in[i]);
    const bool beats = op == ReduceOp::min ? value < held[i] : value > held[i];
    const bool is_nan = value != value;  // NOLINT(misc-redundant-expression)
    held[i] = beats || is_nan ? value : held[i];
  }
}

template <class T, class Wide>
ZEROBAND_INLINE void reduce_group(const Task& task, size_t first, size_t length) {
  std::array<Wide, kGroupValues> held;
  const T* head = reinterpret_cast<const T*>(task.inputs[0]) + first;
  prefetch_ahead(head);
  for (size_t i = 0; i < length; ++i) held[i] = static_cast<Wide>(head[i]);
  for (const std::byte* input : task.inputs.subspan(1)) {
    const T* next = reinterpret_cast<const T*>(input) + first;
    prefetch_ahead(next);
    fold(task.op, next, held.data(), length);
  }
  if (task.divisor != 1) {
    using Divisor = std::conditional_t<std::is_integral_v<Wide>, int64_t, Wide>;
    const auto divisor = static_cast<Divisor>(task.divisor);
    for (size_t i = 0; i < length; ++i) held[i] = static_cast<Wide>(held[i] / divisor);
  }
  T* out = reinterpret_cast<T*>(task.out) + first;
  for (size_t i = 0; i < length; ++i) out[i] = static_cast<T>(held[i]);
}

template <class T, class Wide = T>
ZEROBAND_INLINE void run(const Task& task) {
  const auto body = [&](size_t first, size_t length)
                        ZEROBAND_INLINE_LAMBDA { reduce_group<T, Wide>(task, first, length); };
  for_each_group(task.count, body, reinterpret_cast<const T*>(task.out));
}

}  // namespace

ZEROBAND_VECTORISED void reduce(ReduceOp op, DType dtype, std::span<const std::byte* const> inputs,
                                size_t count, uint64_t divisor, std::byte* out) {
  if (dtype == DType::boolean && op == ReduceOp::sum) op = ReduceOp::max;
  const Task task{op, inputs, count, divisor, out};
  switch (dtype) {
    case DType::float32:
      return run<float>(task);
    case DType::bfloat16:
      return run<BFloat16, float>(task);
    case DType::float16:
      return run<Float16, float>(task);
    case DType::float64:
      return run<double>(task);
    case DType::int8:
      return run<int8_t>(task);
    case DType::uint8:
    case DType::boolean:
      return run<uint8_t>(task);
    case DType::int16:
      return run<int16_t>(task);
    case DType::int32:
      return run<int32_t>(task);
    case DType::int64:
      return run<int64_t>(task);
  }
}

}  // namespace zeroband
