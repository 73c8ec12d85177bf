#include "layout/refinement.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "layout/shards.h"

namespace zeroband {
namespace {

// A short rule can stand for many shards, and two layouts for the product of theirs. These bound
// the memory and the time that a peer's layout can cost.
constexpr size_t kMaxTilesAtOnce = size_t{1} << 21;
constexpr size_t kMaxSteps = size_t{1} << 29;

constexpr uint32_t kNotHeld = UINT32_MAX;

void require_few_tiles(bool few) {
  if (few) return;
  throw std::invalid_argument(
      "the islands' layouts together cut the model into too many tiles; shard it along the same "
      "dimensions on each island");
}

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;
};
using Bounds = std::span<const Interval>;  // A box, by dimension.

// Finds the shards of a parameter that meet a box. It is a binary tree over the shards in their
// order, in which each node has the bounds of all below it. Node n has the children 2n and 2n + 1.
class ShardIndex {
 public:
  ShardIndex(const Layout& layout, uint32_t parameter, size_t dimensions)
      : dimensions_(dimensions) {
    for_each_shard(layout, parameter, [&](const Box& box, uint32_t group) {
      require_few_tiles(groups_.size() < kMaxTilesAtOnce);
      groups_.push_back(group);
      for (size_t d = 0; d < dimensions; ++d) {
        nodes_.push_back({box.offset[d], box.offset[d] + box.size[d]});
      }
    });
    first_leaf_ = std::bit_ceil(groups_.size());
    constexpr Interval kNothing{INT64_MAX, 0};
    nodes_.insert(nodes_.begin(), first_leaf_ * dimensions, kNothing);
    nodes_.resize(2 * first_leaf_ * dimensions, kNothing);
    for (size_t node = first_leaf_ - 1; node > 0; --node) {
      for (size_t d = 0; d < dimensions; ++d) {
        const Interval left = bounds_of(2 * node)[d];
        const Interval right = bounds_of((2 * node) + 1)[d];
        nodes_[(node * dimensions) + d] = {std::min(left.begin, right.begin),
                                           std::max(left.end, right.end)};
      }
    }
  }

  [[nodiscard]] const std::vector<uint32_t>& groups() const { return groups_; }

  // Calls visit(shard, its bounds), in order. Returns how many nodes it has looked at.
  template <class Visit>
  [[nodiscard]] size_t find(Bounds box, Visit visit) const {
    size_t steps = 0;
    for (size_t node = 1; node != 0; ++steps) {
      const bool meets = std::ranges::equal(box, bounds_of(node), [](Interval a, Interval b) {
        return a.begin < b.end && b.begin < a.end;
      });
      if (meets && node < first_leaf_) {
        node *= 2;
        continue;
      }
      if (meets) visit(node - first_leaf_, bounds_of(node));
      node >>= std::countr_one(node);  // Up to the nearest left child, or past the root.
      if (node != 0) node += 1;
    }
    return steps;
  }

 private:
  [[nodiscard]] Bounds bounds_of(size_t node) const {
    return Bounds(nodes_).subspan(node * dimensions_, dimensions_);
  }

  size_t dimensions_;
  size_t first_leaf_ = 1;
  std::vector<uint32_t> groups_;
  std::vector<Interval> nodes_;
};

// The tiles of the layouts so far.
struct Cells {
  struct Owners {
    uint32_t holders = HolderLists::kEmpty;
    uint32_t own_shard = kNotHeld;
  };
  std::vector<Owners> owners;
  std::vector<Interval> bounds;

  [[nodiscard]] Bounds bounds_of(size_t cell, size_t dimensions) const {
    return Bounds(bounds).subspan(cell * dimensions, dimensions);
  }
};

// For each shard, its number among those of the rank.
std::vector<uint32_t> number_held(const ShardIndex& index, const std::vector<bool>& own_groups) {
  std::vector<uint32_t> numbers;
  numbers.reserve(index.groups().size());
  uint32_t next = 0;
  for (const uint32_t group : index.groups()) {
    numbers.push_back(own_groups[group] ? next++ : kNotHeld);
  }
  return numbers;
}

ParameterTiles tiles_in(const Cells& cells, size_t dimensions) {
  ParameterTiles tiles;
  tiles.all.reserve(cells.owners.size());
  Box box{std::vector<int64_t>(dimensions), std::vector<int64_t>(dimensions)};
  for (size_t cell = 0; cell < cells.owners.size(); ++cell) {
    const Bounds bounds = cells.bounds_of(cell, dimensions);
    for (size_t d = 0; d < dimensions; ++d) {
      box.offset[d] = bounds[d].begin;
      box.size[d] = bounds[d].end - bounds[d].begin;
    }
    const auto [holders, own_shard] = cells.owners[cell];
    tiles.all.push_back({holders, box.volume()});
    if (own_shard != kNotHeld) tiles.held.push_back({holders, box, own_shard});
  }
  return tiles;
}

}  // namespace

uint32_t HolderLists::extend(uint32_t list, uint32_t group) {
  const auto [found, added] = numbers_.try_emplace({list, group}, entries_.size());
  if (added) entries_.push_back(found->first);
  require_few_tiles(entries_.size() <= kMaxTilesAtOnce);
  return found->second;
}

std::vector<uint32_t> HolderLists::groups_in(uint32_t list) const {
  std::vector<uint32_t> groups;
  for (; list != kEmpty; list = entries_[list].first) groups.push_back(entries_[list].second);
  std::ranges::reverse(groups);
  return groups;
}

std::vector<uint32_t> HolderLists::sorted(size_t length) const {
  std::vector<uint32_t> lists{kEmpty};
  for (size_t level = 0; level < length; ++level) {
    std::vector<uint32_t> longer;
    for (const uint32_t list : lists) {
      auto child = numbers_.lower_bound({list, 0});
      for (; child != numbers_.end() && child->first.first == list; ++child) {
        longer.push_back(child->second);
      }
    }
    lists = std::move(longer);
  }
  return lists;
}

Refinement::Refinement(std::span<const Layout> layouts, size_t own, uint32_t rank)
    : layouts_(layouts), own_(own), own_groups_(groups_of(layouts[own], rank)) {}

const ParameterTiles& Refinement::tiles_of(uint32_t parameter, const std::vector<int64_t>& shape) {
  std::vector<int32_t> rules;
  for (const Layout& layout : layouts_) {
    if (layout.rule_for(parameter) == nullptr) return without_rule_ = refine(parameter, shape);
    rules.push_back(layout.rule_of[parameter]);
  }
  auto found = by_rules_.find(rules);
  if (found == by_rules_.end()) {
    if (kept_tiles_ > kMaxTilesAtOnce) {
      by_rules_.clear();
      kept_tiles_ = 0;
    }
    found = by_rules_.emplace(std::move(rules), refine(parameter, shape)).first;
    kept_tiles_ += found->second.all.size();
  }
  count_steps(found->second.all.size());
  return found->second;
}

void Refinement::forget() {
  holders_ = {};
  by_rules_.clear();
  kept_tiles_ = 0;
}

ParameterTiles Refinement::refine(uint32_t parameter, const std::vector<int64_t>& shape) {
  const size_t dimensions = shape.size();
  Cells cells;
  cells.owners.emplace_back();
  for (const int64_t extent : shape) cells.bounds.push_back({0, extent});
  for (size_t position = 0; position < layouts_.size(); ++position) {
    const ShardIndex index(layouts_[position], parameter, dimensions);
    const auto held = position == own_ ? number_held(index, own_groups_) : std::vector<uint32_t>();
    Cells finer;
    for (size_t cell = 0; cell < cells.owners.size(); ++cell) {
      const Bounds box = cells.bounds_of(cell, dimensions);
      const Cells::Owners owners = cells.owners[cell];
      count_steps(index.find(box, [&](size_t shard, Bounds other) {
        require_few_tiles(finer.owners.size() < kMaxTilesAtOnce);
        finer.owners.push_back({holders_.extend(owners.holders, index.groups()[shard]),
                                position == own_ ? held[shard] : owners.own_shard});
        for (size_t d = 0; d < dimensions; ++d) {
          finer.bounds.push_back(
              {std::max(box[d].begin, other[d].begin), std::min(box[d].end, other[d].end)});
        }
      }));
    }
    cells = std::move(finer);
  }
  return tiles_in(cells, dimensions);
}

void Refinement::count_steps(size_t steps) {
  steps_ += steps;
  require_few_tiles(steps_ <= kMaxSteps);
}

}  // namespace zeroband
