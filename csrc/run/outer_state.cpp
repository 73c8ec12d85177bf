#include "run/outer_state.h"

namespace zeroband {

Holding::Holding(Offer whole, uint32_t own_rank, Rules run_rules)
    : offer(std::move(whole)), rank(own_rank), rules(run_rules), offsets{0} {
  validate(offer.model, offer.layout);
  layout_id = identify(offer.model, offer.layout);
  shards = shards_of(offer.layout, rank);
  for (const Shard& shard : shards) {
    offsets.push_back(offsets.back() + static_cast<size_t>(shard.box.volume()));
  }
}

Buffer Update::of(const Chunk& chunk) const {
  const auto found = std::ranges::lower_bound(chunks, chunk.id, {}, &Chunk::id);
  if (!moves || found == chunks.end() || found->id != chunk.id) return {};
  return results.of(static_cast<size_t>(found - chunks.begin()));
}

size_t wire_bytes_of(const Chunk& chunk, Codec codec) {
  size_t bytes = 0;
  for (const Piece& piece : chunk.pieces) bytes += encoded_bytes(codec, piece.count);
  return bytes;
}

OuterState::OuterState(std::shared_ptr<const Holding> holding)
    : holding_(std::move(holding)), decoded_(Buffer::allocate(kChunkValues * sizeof(float))) {
  if (!holding_->rules.outer_step) return;
  anchor_ = Buffer::allocate(holding_->offsets.back() * sizeof(float));
  momentum_ = Buffer::allocate(anchor_.size());
}

void OuterState::set_id(Id id) {
  const std::scoped_lock lock(mutex_);
  id_ = id;
}

void OuterState::apply(const Update& update, const ShardArrays& weights) {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; update.moves && i < update.chunks.size(); ++i) {
    apply(*update.tiling, update.chunks[i], update.results.of(i).data(), weights);
  }
  id_ = update.to;
}

void OuterState::apply(const Tiling& tiling, const Chunk& chunk, const std::byte* encoded,
                       const ShardArrays& weights) {
  const Rules& rules = holding_->rules;
  for (const Piece& piece : chunk.pieces) {
    const auto mean = decoded_.floats().first(piece.count);
    decode(rules.codec, encoded, mean);
    encoded += encoded_bytes(rules.codec, piece.count);
    for (const Stretch& stretch : tiling.stretches(piece)) {
      ShardArray out = weights.empty() ? ShardArray() : weights[stretch.shard];
      if (out.data != nullptr) out.data += stretch.in_shard * element_bytes(out.dtype);
      const auto values = mean.subspan(stretch.in_piece, stretch.count);
      const size_t at = holding_->offsets[stretch.shard] + stretch.in_shard;
      if (rules.outer_step) {
        outer_step(out.data, out.dtype, &anchor_.floats()[at], &momentum_.floats()[at], values,
                   rules.rates);
      } else if (out.data != nullptr) {
        narrow(values, out.dtype, out.data);
      }
    }
  }
}

template <class Visit>
void OuterState::for_each_stretch(const Tiling& tiling, const Chunk& chunk, Visit visit) const {
  size_t in_chunk = 0;
  for (const Piece& piece : chunk.pieces) {
    for (const Stretch& stretch : tiling.stretches(piece)) {
      visit(in_chunk + stretch.in_piece, holding_->offsets[stretch.shard] + stretch.in_shard,
            stretch.count);
    }
    in_chunk += piece.count;
  }
}

std::optional<Id> OuterState::try_read(const Tiling& tiling, const Chunk& chunk,
                                       const Buffer& out) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  for_each_stretch(tiling, chunk, [&](size_t in_chunk, size_t at, size_t count) {
    std::copy_n(&anchor_.floats()[at], count, &out.floats()[in_chunk]);
    std::copy_n(&momentum_.floats()[at], count, &out.floats()[chunk.count + in_chunk]);
  });
  return id_;
}

void OuterState::write(const Tiling& tiling, const Chunk& chunk, const Buffer& in) {
  for_each_stretch(tiling, chunk, [&](size_t in_chunk, size_t at, size_t count) {
    std::copy_n(&in.floats()[in_chunk], count, &anchor_.floats()[at]);
    std::copy_n(&in.floats()[chunk.count + in_chunk], count, &momentum_.floats()[at]);
  });
}

void OuterState::copy_from(const OuterState& other, const Tiling& tiling, const Chunk& chunk) {
  for_each_stretch(tiling, chunk, [&](size_t /*in_chunk*/, size_t at, size_t count) {
    std::copy_n(&other.anchor_.floats()[at], count, &anchor_.floats()[at]);
    std::copy_n(&other.momentum_.floats()[at], count, &momentum_.floats()[at]);
  });
}

Id digest_box(std::span<const float> values, const Box& box, std::span<const int64_t> shape) {
  Id sum = 0;
  for (const Stretch& stretch : stretches_of(box, 0, values.size(), box, shape)) {
    sum += digest(values.subspan(stretch.in_piece, stretch.count), stretch.in_parameter);
  }
  return sum;
}

}  // namespace zeroband
