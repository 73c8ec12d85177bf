#include "diloco/state_chunk.h"

#include <algorithm>
#include <cstring>

#include "kernels/floats.h"

namespace zeroband {
namespace {

constexpr size_t kHalf = sizeof(uint16_t);

uint32_t bits_in_any(std::span<const float> values) {
  uint32_t bits = 0;
  for (const float value : values) bits |= bits_of(value);
  return bits;
}

}  // namespace

bool is_packed_state(size_t count, size_t length) {
  return length > 0 && length <= max_state_bytes(count) && length % (count * kHalf) == 0;
}

// Bits are cut, not rounded, so that even a NaN arrives as it is.
Buffer pack_state(std::span<const float> values, BufferPool& pool) {
  const std::span<const float> anchor = values.first(values.size() / 2);
  std::span<const float> momentum = values.subspan(anchor.size());
  if (bits_in_any(momentum) == 0) momentum = {};
  const bool halved = static_cast<uint16_t>(bits_in_any(anchor)) == 0;
  const size_t anchor_bytes = halved ? anchor.size() * kHalf : anchor.size_bytes();
  Buffer packed = pool.take(anchor_bytes + momentum.size_bytes());
  if (halved) {
    std::ranges::transform(anchor, reinterpret_cast<uint16_t*>(packed.data()),
                           [](float value) { return static_cast<uint16_t>(bits_of(value) >> 16); });
  } else {
    std::ranges::copy(anchor, packed.floats().begin());
  }
  std::ranges::copy(std::as_bytes(momentum), packed.data() + anchor_bytes);
  return packed;
}

void unpack_state(std::span<const std::byte> packed, std::span<float> values) {
  const std::span<float> anchor = values.first(values.size() / 2);
  const std::span<float> momentum = values.subspan(anchor.size());
  if (packed.size() > anchor.size_bytes()) {
    std::memcpy(momentum.data(), packed.last(momentum.size_bytes()).data(), momentum.size_bytes());
    packed = packed.first(packed.size() - momentum.size_bytes());
  } else {
    std::ranges::fill(momentum, 0.0F);
  }
  if (packed.size() == anchor.size_bytes()) {
    std::memcpy(anchor.data(), packed.data(), packed.size());
    return;
  }
  const std::span halves(reinterpret_cast<const uint16_t*>(packed.data()), anchor.size());
  std::ranges::transform(halves, anchor.begin(),
                         [](uint16_t half) { return float_of(uint32_t{half} << 16); });
}

}  // namespace zeroband
