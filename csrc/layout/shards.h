// The shards that a valid layout stands for, whether it lists them or gives a rule.
#pragma once

#include <functional>

#include "layout/layout.h"

namespace zeroband {

using ShardVisitor = std::function<void(const Box& box, uint32_t group)>;

// In the layout's order. The box is valid only during the visit.
void for_each_shard(const Layout& layout, uint32_t parameter, const ShardVisitor& visit);

// For each group, whether the rank is in it.
std::vector<bool> groups_of(const Layout& layout, uint32_t rank);

// Those that the rank holds, sorted by parameter.
std::vector<Shard> shards_of(const Layout& layout, uint32_t rank);

}  // namespace zeroband
