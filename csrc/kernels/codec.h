// Codecs: how float32 values look on the wire.
//
// int8 and int4 cut the values into blocks of 256. A block is a float32 scale, then one signed
// level for each value; a non-finite value makes its whole block non-finite. Every encoding is
// padded with zeros to a multiple of four bytes, so that encodings can lie end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace zeroband {

enum class Codec : uint8_t { fp32, bf16, int8, int4 };

constexpr size_t kBlockValues = 256;

size_t encoded_bytes(Codec codec, size_t count);

void encode(Codec codec, std::span<const float> values, std::byte* out);

void decode(Codec codec, const std::byte* in, std::span<float> values);

// sum += factor * decoded
void decode_add(Codec codec, const std::byte* in, float factor, std::span<float> sum);

}  // namespace zeroband
