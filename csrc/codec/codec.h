// Codecs: how float32 values look on the wire.
//
// An encoding may have any length up to max_bytes(). It says where it ends, given the count of its
// values, and is padded to a multiple of four bytes, so that encodings can lie end to end.
// Codecs have no state, and give the same bytes on every CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace zeroband {

// The numbers are on the wire and in checkpoints.
enum class CodecId : uint8_t { fp32 = 0, bf16 = 1, int8 = 2, int4 = 3, int2 = 4 };

// Arrays are cut only at multiples of this, so that a cut never changes a codec's blocks.
constexpr size_t kBlockValues = 256;

class Codec {
 public:
  virtual ~Codec() = default;

  [[nodiscard]] virtual CodecId id() const = 0;
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual size_t max_bytes(size_t count) const = 0;
  // The length of the encoding at the start of a peer's bytes; nothing if it is malformed.
  // This default is for codecs of fixed length.
  [[nodiscard]] virtual std::optional<size_t> measure(std::span<const std::byte> in,
                                                      size_t count) const {
    return in.size() < max_bytes(count) ? std::nullopt : std::optional(max_bytes(count));
  }

  // Each returns the length of the encoding. Decoders trust it: measure() a peer's bytes first.
  virtual size_t encode(std::span<const float> values, std::byte* out) const = 0;
  virtual size_t decode(const std::byte* in, std::span<float> values) const = 0;
  // sum += factor * decoded
  virtual size_t decode_add(const std::byte* in, float factor, std::span<float> sum) const = 0;
};

// Every codec, in the order of their ids.
std::span<const Codec* const> codecs();
const Codec& codec_of(CodecId id);

inline double bytes_per_value(CodecId id) {
  return static_cast<double>(codec_of(id).max_bytes(kBlockValues)) / kBlockValues;
}

constexpr size_t padded(size_t bytes) { return (bytes + 3) / 4 * 4; }

}  // namespace zeroband
