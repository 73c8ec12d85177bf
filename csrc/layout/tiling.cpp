#include "layout/tiling.h"

#include <iterator>
#include <utility>

#include "codec/codec.h"
#include "kernels/digest.h"

namespace zeroband {
namespace {

struct Cell {
  Tile tile;
  std::vector<uint32_t> groups;
};

std::span<const Shard> shards_of_parameter(std::span<const Shard> shards, uint32_t parameter) {
  const auto range = std::ranges::equal_range(shards, parameter, {}, &Shard::parameter);
  return {range.begin(), range.end()};
}

std::vector<Cell> refine(const std::vector<Cell>& cells, std::span<const Shard> shards) {
  std::vector<Cell> finer;
  for (const Cell& cell : cells) {
    for (const Shard& shard : shards) {
      if (auto common = intersection(cell.tile.box, shard.box)) {
        finer.push_back({{std::move(*common)}, cell.groups});
        finer.back().groups.push_back(shard.group);
      }
    }
  }
  return finer;
}

}  // namespace

std::vector<Shard> shards_of(const Layout& layout, uint32_t rank) {
  std::vector<Shard> held;
  std::ranges::copy_if(layout.shards, std::back_inserter(held),
                       [&](const Shard& shard) { return layout.holds(rank, shard); });
  return held;
}

Tiling::Tiling(Model model, std::map<uint64_t, Layout> layouts, uint64_t own, uint32_t rank)
    : model_(std::move(model)),
      layouts_(std::move(layouts)),
      shards_(shards_of(layouts_.at(own), rank)) {
  for (const auto& [layout_id, layout] : layouts_) id_ = mix(id_, layout_id);

  std::map<std::pair<uint32_t, std::vector<uint32_t>>, std::vector<Tile>> tiles_by_holders;
  for (uint32_t index = 0; index < model_.parameters.size(); ++index) {
    const auto& shape = model_.parameters[index].shape;
    std::vector<Cell> cells{{{{std::vector<int64_t>(shape.size()), shape}}, {}}};
    for (const auto& [layout_id, layout] : layouts_) {
      cells = refine(cells, shards_of_parameter(layout.shards, index));
    }
    for (Cell& cell : cells) {
      for (const Shard& shard : shards_of_parameter(shards_, index)) {
        if (intersection(shard.box, cell.tile.box)) {
          cell.tile.shard = static_cast<uint32_t>(&shard - shards_.data());
        }
      }
      tiles_by_holders[{model_.parameters[index].fragment, cell.groups}].push_back(
          std::move(cell.tile));
    }
  }

  uint32_t next_id = 0;
  for (const auto& [key, tiles] : tiles_by_holders) {
    const Chunk blank{.fragment = key.first, .groups = key.second};
    const auto ranks = replicas(blank, own);
    pack(tiles, blank, std::ranges::find(ranks, rank) != ranks.end(), next_id);
  }
}

void Tiling::pack(std::span<const Tile> tiles, const Chunk& blank, bool held, uint32_t& next_id) {
  size_t room = 0;
  for (const Tile& tile : tiles) {
    if (held) tiles_.push_back(tile);
    const auto volume = static_cast<size_t>(tile.box.volume());
    for (size_t first = 0; first < volume;) {
      if (room < kBlockValues) {
        if (held) chunks_.emplace_back(blank).id = next_id;
        ++next_id;
        room = kChunkValues;
      }
      const size_t count = std::min(volume - first, room / kBlockValues * kBlockValues);
      if (held) {
        chunks_.back().pieces.push_back(
            {static_cast<uint32_t>(tiles_.size() - 1), static_cast<int64_t>(first), count});
        chunks_.back().count += count;
      }
      first += count;
      room -= count;
    }
  }
}

const Chunk* Tiling::find(uint32_t chunk_id) const {
  const auto found = std::ranges::lower_bound(chunks_, chunk_id, {}, &Chunk::id);
  return found != chunks_.end() && found->id == chunk_id ? &*found : nullptr;
}

std::span<const uint32_t> Tiling::replicas(const Chunk& chunk, uint64_t layout) const {
  const auto found = layouts_.find(layout);
  const auto position = static_cast<size_t>(std::distance(layouts_.begin(), found));
  const uint32_t group = chunk.groups.at(position);
  return found->second.groups[group];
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
