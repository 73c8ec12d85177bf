// What a run trains (the model) and how one island spreads it over its ranks (a layout).
#pragma once

#include <cstdint>
#include <optional>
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

struct Layout {
  uint32_t ranks = 0;
  std::vector<std::vector<uint32_t>> groups;  // Sets of ranks that hold the same values.
  std::vector<Shard> shards;                  // Sorted by parameter; they cover the model once.

  [[nodiscard]] bool holds(uint32_t rank, const Shard& shard) const;
  bool operator==(const Layout&) const = default;
};
ZEROBAND_RECORD(Layout, ranks, groups, shards)

std::optional<Box> intersection(const Box& a, const Box& b);

// Throws std::invalid_argument unless the layout covers each value of the model exactly once.
void validate(const Model& model, const Layout& layout);

uint64_t identify(const Model& model);
uint64_t identify(const Model& model, const Layout& layout);

// In words, the first way in which a newcomer's model differs from the run's.
std::string first_difference(const Model& newcomer, const Model& run);

}  // namespace zeroband
