// The common refinement of several islands' layouts, as one rank sees it.
//
// A tile is a box that lies within one shard of every layout. Tiles that the same ranks hold are
// packed into chunks, the unit of sending; a piece is the part of a tile in one chunk, cut on a
// codec block. Every rank of every island numbers the chunks alike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "layout/layout.h"
#include "layout/shards.h"

namespace zeroband {

constexpr size_t kChunkValues = size_t{64} * 1024;

struct Tile {
  Box box;
  uint32_t shard = 0;  // Among this rank's shards.
};

struct Piece {
  uint32_t tile = 0;
  int64_t first = 0;  // In the tile's row-major order.
  size_t count = 0;
};

struct Chunk {
  uint32_t id = 0;
  uint32_t fragment = 0;
  size_t count = 0;
  std::vector<uint32_t> groups;  // For each layout, the group of ranks that holds the chunk.
  std::vector<Piece> pieces;
};

// Values that are adjacent in a piece, in a shard and in the whole parameter.
struct Segment {
  uint32_t shard;
  size_t in_piece;
  size_t in_shard;
  uint64_t in_parameter;
  size_t count;
};

class Tiling {
 public:
  // `layouts` are valid for the model, by id; `own` is this rank's. Throws
  // std::invalid_argument if they cut it into too many tiles or chunks.
  Tiling(Model model, std::map<uint64_t, Layout> layouts, uint64_t own, uint32_t rank);

  [[nodiscard]] uint64_t id() const { return id_; }
  // The chunks that this rank holds, by rising id.
  [[nodiscard]] std::span<const Chunk> chunks() const { return chunks_; }
  [[nodiscard]] const Chunk* find(uint32_t chunk_id) const;
  [[nodiscard]] bool knows(uint64_t layout) const {
    return std::ranges::binary_search(layout_ids_, layout);
  }

  [[nodiscard]] std::span<const uint32_t> replicas(const Chunk& chunk, uint64_t layout) const;
  // The one replica that sends the chunk to other islands, so that each value leaves the island
  // once.
  [[nodiscard]] uint32_t holder(const Chunk& chunk, uint64_t layout) const;

  [[nodiscard]] std::vector<Segment> segments(const Piece& piece) const;

 private:
  [[nodiscard]] size_t position_of(uint64_t layout) const;
  void pack(std::span<Tile> tiles, Chunk blank);

  Model model_;
  std::vector<uint64_t> layout_ids_;  // Sorted.
  std::vector<Layout> layouts_;
  uint64_t id_ = 0;
  std::vector<Shard> shards_;
  std::vector<Tile> tiles_;
  std::vector<Chunk> chunks_;
};

// The segments of `count` values from `first` of a box that lies within `shard`.
std::vector<Segment> segments_of(const Box& box, int64_t first, size_t count, const Box& shard,
                                 std::span<const int64_t> shape);

}  // namespace zeroband
