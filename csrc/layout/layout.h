// What a run trains (the model) and how one island spreads it over its ranks (a layout).
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/record.h"

namespace zeroband {

struct Parameter {
  std::string name;
  std::vector<int64_t> shape;  // At least one dimension.
  uint32_t fragment = 0;
  // Nothing says whether the ranks' tensors of this name are replicas or shards, so each is a
  // parameter of its own, shared with the same rank of the other islands.
  bool paired = false;
  bool operator==(const Parameter&) const = default;
};
ZEROBAND_RECORD(Parameter, name, shape, fragment, paired)

struct Model {
  std::vector<Parameter> parameters;  // Sorted by name.
  uint32_t generation = 1;            // A script may train several models in turn.
  bool operator==(const Model&) const = default;
};
ZEROBAND_RECORD(Model, parameters, generation)

struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> size;

  [[nodiscard]] int64_t volume() const;
  bool operator==(const Box&) const = default;
};
ZEROBAND_RECORD(Box, offset, size)

// A box of one parameter, which each rank of a group holds as a row-major array.
struct Shard {
  uint32_t parameter = 0;
  Box box;
  uint32_t group = 0;
  bool operator==(const Shard&) const = default;
};
ZEROBAND_RECORD(Shard, parameter, box, group)

// Cuts one dimension as torch.chunk does: all parts are equal, but for short or empty ones at the
// end.
struct Cut {
  uint32_t dimension = 0;
  uint32_t parts = 1;
  bool operator==(const Cut&) const = default;
};
ZEROBAND_RECORD(Cut, dimension, parts)

// Each cut divides every part that the cuts before it have left. Each cell that is not empty is a
// shard.
struct Grid {
  std::vector<Cut> cuts;         // Sorted by dimension.
  std::vector<uint32_t> groups;  // One for each cell; the last cut's part varies fastest.
  bool operator==(const Grid&) const = default;
};
ZEROBAND_RECORD(Grid, cuts, groups)

// The shards of all parameters that have one shape and one grid.
struct Rule {
  std::vector<int64_t> shape;
  uint32_t grid = 0;
  bool operator==(const Rule&) const = default;
};
ZEROBAND_RECORD(Rule, shape, grid)

constexpr int32_t kNoRule = -1;
// An id takes a pass over every shard, on the thread that sends heartbeats.
constexpr size_t kMaxShards = size_t{1} << 25;

// Each parameter names a rule, or has its shards listed. layout/shards.h hides the difference.
struct Layout {
  uint32_t ranks = 0;
  std::vector<std::vector<uint32_t>> groups;  // Sets of ranks that hold the same values.
  std::vector<Shard> shards;                  // Of parameters with no rule, sorted by parameter.
  std::vector<Grid> grids;
  std::vector<Rule> rules;
  std::vector<int32_t> rule_of;  // For each parameter; or empty, if none has a rule.

  [[nodiscard]] const Rule* rule_for(uint32_t parameter) const {
    const bool has_rule = parameter < rule_of.size() && rule_of[parameter] != kNoRule;
    return has_rule ? &rules[static_cast<size_t>(rule_of[parameter])] : nullptr;
  }
  bool operator==(const Layout&) const = default;
};
ZEROBAND_RECORD(Layout, ranks, groups, shards, grids, rules, rule_of)

// Throws std::invalid_argument unless the layout covers each value of the model exactly once.
// Returns a bound on the number of its shards, which is at most kMaxShards.
size_t validate(const Model& model, const Layout& layout);

uint64_t identify(const Model& model);
// Of a valid layout. It is the same whether shards are listed or follow from rules.
uint64_t identify(const Model& model, const Layout& layout);

// In words, the first way in which a newcomer's model differs from the run's.
std::string first_difference(const Model& newcomer, const Model& run);

}  // namespace zeroband
