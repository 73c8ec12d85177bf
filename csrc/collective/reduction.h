// What an all-reduce sums, and the arithmetic on it.
#pragma once

#include <span>

#include "protocol/frames.h"

namespace zeroband {

struct Participant {
  Id island = 0;
  Id layout = 0;
  uint32_t ranks = 0;
};

// One island's values for a chunk, encoded.
struct Contribution {
  Buffer bytes;  // Empty if the island has nothing to add.
  uint64_t weight = 0;
};

// What a rank learns of its own values while it encodes them. Those of chunks add up.
struct Summary {
  Id digest = 0;
  double squares = 0;
  Id own_digest = 0;  // Also covers the chunks of which another replica is the holder.
  Id imbalance = 0;   // Those of a chunk's replicas add up to 0 if they are equal.

  Summary& operator+=(const Summary& other) {
    digest += other.digest;
    squares += other.squares;
    own_digest += other.own_digest;
    imbalance += other.imbalance;
    return *this;
  }
};

// A chunk is named by its index among those that this rank has. No method changes anything, so
// any of them may run on any thread.
class Reduction {
 public:
  virtual ~Reduction() = default;

  [[nodiscard]] virtual size_t chunks() const = 0;
  // Ids rise with the index, and mean the same on every rank.
  [[nodiscard]] virtual uint32_t id(size_t chunk) const = 0;
  [[nodiscard]] virtual uint32_t holder(size_t chunk, const Participant& participant) const = 0;
  [[nodiscard]] virtual std::span<const uint32_t> replicas(size_t chunk) const = 0;
  // The size of the chunk's values before they are encoded.
  [[nodiscard]] virtual size_t plain_bytes(size_t chunk) const = 0;
  // These two describe the payload of a `contribution` or `result` frame.
  [[nodiscard]] virtual size_t max_bytes(size_t chunk, FrameType type) const = 0;
  [[nodiscard]] virtual bool well_formed(size_t chunk, FrameType type,
                                         std::span<const std::byte> bytes) const = 0;

  // Where replicas have different values, the holder gathers their plain inputs first.
  [[nodiscard]] virtual bool gathers() const { return false; }
  [[nodiscard]] virtual Buffer input(size_t /*chunk*/) const { return {}; }

  [[nodiscard]] virtual std::pair<Buffer, Summary> encode(size_t chunk,
                                                          std::span<const Buffer> inputs) const = 0;
  // What a replica that is not the chunk's holder learns in place of encoding it.
  [[nodiscard]] virtual bool inspects() const { return false; }
  [[nodiscard]] virtual Summary inspect(size_t /*chunk*/) const { return {}; }
  // Sums in the order given. Returns the length of the encoded result.
  virtual size_t combine(size_t chunk, std::span<const Contribution> contributions,
                         std::byte* out) const = 0;
  // Whether this rank's contribution is its input as it stands, with no summary, and no other rank
  // of its island needs its results. Then sums can wait for the commit and go over the input.
  [[nodiscard]] virtual bool sums_in_place() const { return false; }
};

}  // namespace zeroband
