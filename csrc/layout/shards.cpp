#include "layout/shards.h"

#include <algorithm>
#include <span>

namespace zeroband {
namespace {

// `groups` are those of the cells within the box.
// NOLINTNEXTLINE(misc-no-recursion): a valid grid has few cuts.
void visit_cells(Box& box, std::span<const Cut> cuts, std::span<const uint32_t> groups,
                 const ShardVisitor& visit) {
  if (cuts.empty()) return visit(box, groups.front());
  const auto [dimension, parts] = cuts.front();
  const int64_t offset = box.offset[dimension];
  const int64_t extent = box.size[dimension];
  const int64_t step = (extent + parts - 1) / parts;
  const size_t cells = groups.size() / parts;
  for (int64_t done = 0; done < extent; done += step, groups = groups.subspan(cells)) {
    box.offset[dimension] = offset + done;
    box.size[dimension] = std::min(step, extent - done);
    visit_cells(box, cuts.subspan(1), groups.first(cells), visit);
  }
  box.offset[dimension] = offset;
  box.size[dimension] = extent;
}

}  // namespace

void for_each_shard(const Layout& layout, uint32_t parameter, const ShardVisitor& visit) {
  if (const Rule* rule = layout.rule_for(parameter)) {
    Box box{std::vector<int64_t>(rule->shape.size()), rule->shape};
    const Grid& grid = layout.grids[rule->grid];
    if (box.volume() > 0) visit_cells(box, grid.cuts, grid.groups, visit);
    return;
  }
  for (const Shard& shard :
       std::ranges::equal_range(layout.shards, parameter, {}, &Shard::parameter)) {
    visit(shard.box, shard.group);
  }
}

std::vector<bool> groups_of(const Layout& layout, uint32_t rank) {
  std::vector<bool> member;
  member.reserve(layout.groups.size());
  for (const auto& group : layout.groups) member.push_back(std::ranges::binary_search(group, rank));
  return member;
}

std::vector<Shard> shards_of(const Layout& layout, uint32_t rank) {
  const std::vector<bool> member = groups_of(layout, rank);
  const size_t listed = layout.shards.empty() ? 0 : size_t{layout.shards.back().parameter} + 1;
  std::vector<Shard> held;
  for (uint32_t index = 0; index < std::max(listed, layout.rule_of.size()); ++index) {
    for_each_shard(layout, index, [&](const Box& box, uint32_t group) {
      if (member[group]) held.push_back({index, box, group});
    });
  }
  return held;
}

}  // namespace zeroband
