// One rank's share of the anchor and momentum, and the arithmetic of a round on it.
#pragma once

#include <mutex>

#include "collective/exchange.h"
#include "kernels/codec.h"
#include "kernels/outer_step.h"
#include "membership/messages.h"
#include "plan/tiling.h"

namespace zeroband {

struct Rules {
  bool outer_step = true;  // Without it, rounds average gradients and there is no outer state.
  Codec codec = Codec::fp32;
  OuterRates rates;
  uint32_t fragments = 1;
};

// What one rank holds of the model, and how its rounds work.
struct Holding {
  Holding(Offer whole, uint32_t own_rank, Rules run_rules);

  Offer offer;
  uint32_t rank;
  Rules rules;
  Id layout_id;
  std::vector<Shard> shards;
  std::vector<size_t> offsets;  // Of each shard in the state, and then the total.
};

// A host array for each shard of a holding; null for shards outside the round's fragment.
struct ShardArray {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
};
using ShardArrays = std::vector<ShardArray>;

// A round's mean, as it was on the wire.
struct Update {
  std::shared_ptr<const Tiling> tiling;
  std::span<const Chunk> chunks;
  Results results;
  Id from = 0;
  Id to = 0;
  bool moves = false;  // A round that no steps lie behind leaves the state as it is.

  // Empty if the update leaves the chunk alone.
  [[nodiscard]] Buffer of(const Chunk& chunk) const;
};

size_t wire_bytes_of(const Chunk& chunk, Codec codec);

class OuterState {
 public:
  explicit OuterState(std::shared_ptr<const Holding> holding);

  [[nodiscard]] const std::shared_ptr<const Holding>& holding() const { return holding_; }
  [[nodiscard]] const Buffer& anchor() const { return anchor_; }
  [[nodiscard]] const Buffer& momentum() const { return momentum_; }
  void set_id(Id id);

  // Takes the outer step and writes the new anchor to `weights`, if there are any.
  // Without an outer step, writes the mean there.
  void apply(const Update& update, const ShardArrays& weights);
  void apply(const Tiling& tiling, const Chunk& chunk, const std::byte* encoded,
             const ShardArrays& weights);

  // A chunk in transit is its anchor, then its momentum.
  static size_t transit_bytes(const Chunk& chunk) { return 2 * chunk.count * sizeof(float); }
  // Returns the id of the state that was read; nothing, rather than wait for an outer step.
  std::optional<Id> try_read(const Tiling& tiling, const Chunk& chunk, const Buffer& out);
  void write(const Tiling& tiling, const Chunk& chunk, const Buffer& in);
  void copy_from(const OuterState& other, const Tiling& tiling, const Chunk& chunk);

 private:
  // Calls visit(position in the chunk, position in the state, count).
  template <class Visit>
  void for_each_stretch(const Tiling& tiling, const Chunk& chunk, Visit visit) const;

  std::shared_ptr<const Holding> holding_;
  Buffer anchor_;
  Buffer momentum_;
  Buffer decoded_;
  std::mutex mutex_;  // The training thread steps while the data thread donates.
  Id id_ = 0;
};

// The digest of a box of a tensor. Those of boxes that cover the tensor add up to one value.
Id digest_box(std::span<const float> values, const Box& box, std::span<const int64_t> shape);

}  // namespace zeroband
