#include "layout/tiling.h"

#include <stdexcept>
#include <utility>

#include "codec/codec.h"
#include "kernels/digest.h"
#include "layout/refinement.h"

namespace zeroband {
namespace {

// How many chunks some tiles fill, as Tiling::pack would fill them. Ids count other ranks' too.
struct ChunkCount {
  size_t chunks = 0;
  size_t room = 0;  // In the last.

  void add(size_t volume) {
    const size_t fits = room / kBlockValues * kBlockValues;
    if (volume <= fits) {
      room -= volume;
      return;
    }
    const size_t more = (volume - fits + kChunkValues - 1) / kChunkValues;
    chunks += more;
    room = (more * kChunkValues) - (volume - fits);
  }
};

std::map<uint32_t, std::vector<uint32_t>> parameters_by_fragment(const Model& model) {
  std::map<uint32_t, std::vector<uint32_t>> fragments;
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    fragments[model.parameters[index].fragment].push_back(index);
  }
  return fragments;
}

}  // namespace

// Chunks are numbered by fragment, then by their holders' groups, then by parameter and tile.
Tiling::Tiling(Model model, std::map<uint64_t, Layout> layouts, uint64_t own, uint32_t rank)
    : model_(std::move(model)), shards_(shards_of(layouts.at(own), rank)) {
  for (auto& [layout_id, layout] : layouts) {
    id_ = mix(id_, layout_id);
    layout_ids_.push_back(layout_id);
    layouts_.push_back(std::move(layout));
  }
  Refinement refinement(layouts_, position_of(own), rank);
  const HolderLists& holders = refinement.holders();
  size_t next_id = 0;
  for (const auto& [fragment, parameters] : parameters_by_fragment(model_)) {
    refinement.forget();
    std::vector<ChunkCount> counts;
    std::map<uint32_t, std::vector<Tile>> held;
    for (const uint32_t index : parameters) {
      const ParameterTiles& tiles = refinement.tiles_of(index, model_.parameters[index].shape);
      counts.resize(holders.size());
      for (const auto& [list, volume] : tiles.all) counts[list].add(static_cast<size_t>(volume));
      const auto first = static_cast<uint32_t>(
          std::ranges::lower_bound(shards_, index, {}, &Shard::parameter) - shards_.begin());
      for (const auto& [list, box, shard] : tiles.held) held[list].push_back({box, first + shard});
    }
    for (const uint32_t list : holders.sorted(layouts_.size())) {
      const auto first_id = static_cast<uint32_t>(next_id);
      next_id += counts[list].chunks;
      if (next_id > UINT32_MAX) throw std::invalid_argument("the model has too many chunks");
      if (const auto own_tiles = held.find(list); own_tiles != held.end()) {
        pack(own_tiles->second,
             {.id = first_id, .fragment = fragment, .groups = holders.groups_in(list)});
      }
    }
  }
}

// `blank` has the id of the first chunk.
void Tiling::pack(std::span<Tile> tiles, Chunk blank) {
  size_t room = 0;
  for (Tile& tile : tiles) {
    const auto volume = static_cast<size_t>(tile.box.volume());
    tiles_.push_back(std::move(tile));
    for (size_t first = 0; first < volume;) {
      if (room < kBlockValues) {
        chunks_.push_back(blank);
        blank.id += 1;
        room = kChunkValues;
      }
      const size_t count = std::min(volume - first, room / kBlockValues * kBlockValues);
      chunks_.back().pieces.push_back(
          {static_cast<uint32_t>(tiles_.size() - 1), static_cast<int64_t>(first), count});
      chunks_.back().count += count;
      first += count;
      room -= count;
    }
  }
}

size_t Tiling::position_of(uint64_t layout) const {
  const auto found = std::ranges::lower_bound(layout_ids_, layout);
  if (found == layout_ids_.end() || *found != layout) throw std::out_of_range("an unknown layout");
  return static_cast<size_t>(found - layout_ids_.begin());
}

const Chunk* Tiling::find(uint32_t chunk_id) const {
  const auto found = std::ranges::lower_bound(chunks_, chunk_id, {}, &Chunk::id);
  return found != chunks_.end() && found->id == chunk_id ? &*found : nullptr;
}

std::span<const uint32_t> Tiling::replicas(const Chunk& chunk, uint64_t layout) const {
  const size_t position = position_of(layout);
  return layouts_[position].groups[chunk.groups.at(position)];
}

uint32_t Tiling::holder(const Chunk& chunk, uint64_t layout) const {
  const auto ranks = replicas(chunk, layout);
  return ranks[chunk.id % ranks.size()];
}

std::vector<Segment> Tiling::segments(const Piece& piece) const {
  const Tile& tile = tiles_[piece.tile];
  const Shard& shard = shards_[tile.shard];
  auto found = segments_of(tile.box, piece.first, piece.count, shard.box,
                           model_.parameters[shard.parameter].shape);
  for (Segment& segment : found) segment.shard = tile.shard;
  return found;
}

std::vector<Segment> segments_of(const Box& box, int64_t first, size_t count, const Box& shard,
                                 std::span<const int64_t> shape) {
  // Values stay adjacent through the trailing dimensions that the box spans whole, and one more.
  int64_t row = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    row *= box.size[d];
    if (box.size[d] != shape[d]) break;
  }
  std::vector<Segment> found;
  for (size_t done = 0; done < count; done += found.back().count) {
    const int64_t position = first + static_cast<int64_t>(done);
    int64_t rest = position;
    int64_t in_shard = 0;
    int64_t in_parameter = 0;
    int64_t shard_stride = 1;
    int64_t parameter_stride = 1;
    for (size_t d = shape.size(); d-- > 0;) {
      const int64_t coordinate = box.offset[d] + (rest % box.size[d]);
      rest /= box.size[d];
      in_shard += (coordinate - shard.offset[d]) * shard_stride;
      in_parameter += coordinate * parameter_stride;
      shard_stride *= shard.size[d];
      parameter_stride *= shape[d];
    }
    found.push_back({0, done, static_cast<size_t>(in_shard), static_cast<uint64_t>(in_parameter),
                     std::min(count - done, static_cast<size_t>(row - (position % row)))});
  }
  return found;
}

}  // namespace zeroband
