// Cuts parameters into tiles: the boxes that lie within one shard of each of several layouts.
//
// A parameter's tiles are ordered by their shard in the first layout, then in the second, and so
// on. Parameters with the same rules have the same tiles, so those are worked out once.
#pragma once

#include <map>
#include <span>

#include "layout/layout.h"

namespace zeroband {

// Numbers the lists that have one group from each layout. They form a tree, a level to a layout.
class HolderLists {
 public:
  static constexpr uint32_t kEmpty = 0;

  uint32_t extend(uint32_t list, uint32_t group);
  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] std::vector<uint32_t> groups_in(uint32_t list) const;
  // The lists of this length, in lexicographic order.
  [[nodiscard]] std::vector<uint32_t> sorted(size_t length) const;

 private:
  using Entry = std::pair<uint32_t, uint32_t>;  // The list without its last group, and that group.
  std::vector<Entry> entries_{Entry()};
  std::map<Entry, uint32_t> numbers_;
};

struct ParameterTiles {
  struct Any {
    uint32_t holders;
    int64_t volume;
  };
  struct Held {
    uint32_t holders;
    Box box;
    uint32_t shard;  // Among this rank's shards of the parameter.
  };
  std::vector<Any> all;
  std::vector<Held> held;
};

// Its methods throw std::invalid_argument if the layouts have too many tiles to work through.
class Refinement {
 public:
  // The layouts are valid and outlive it. `own` is the position of the rank's.
  Refinement(std::span<const Layout> layouts, size_t own, uint32_t rank);

  // Valid until the next call.
  const ParameterTiles& tiles_of(uint32_t parameter, const std::vector<int64_t>& shape);
  [[nodiscard]] const HolderLists& holders() const { return holders_; }
  // Numbers the holders from the start again, which frees those of the tiles so far.
  void forget();

 private:
  ParameterTiles refine(uint32_t parameter, const std::vector<int64_t>& shape);
  void count_steps(size_t steps);

  std::span<const Layout> layouts_;
  size_t own_;
  std::vector<bool> own_groups_;
  HolderLists holders_;
  std::map<std::vector<int32_t>, ParameterTiles> by_rules_;
  size_t kept_tiles_ = 0;
  ParameterTiles without_rule_;
  size_t steps_ = 0;
};

}  // namespace zeroband
