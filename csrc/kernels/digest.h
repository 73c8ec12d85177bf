// Hashes that find accidents, not attacks.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace zeroband {

constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t state = (seed * 0x9e3779b97f4a7c15) + value + 1;
  state = (state ^ (state >> 32)) * 0xd6e8feb86659fd93;
  state = (state ^ (state >> 32)) * 0xd6e8feb86659fd93;
  return state ^ (state >> 32);
}

constexpr uint64_t mix(uint64_t seed, std::string_view text) {
  for (const char letter : text) seed = mix(seed, static_cast<unsigned char>(letter));
  return mix(seed, text.size());
}

// A sum of hashes of (position, bits): digests of the parts of an array add up to the digest of
// the whole, however it is cut. `position` is that of the first value.
uint64_t digest(std::span<const float> values, uint64_t position);

}  // namespace zeroband
