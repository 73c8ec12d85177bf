// What a run trains (the model) and how one island spreads it over its ranks (a layout).
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace zeroband {

struct Parameter {
  std::string name;
  std::vector<int64_t> shape;  // At least one dimension.
  uint32_t fragment = 0;
  bool operator==(const Parameter&) const = default;
};

// An empty parameter with this prefix states, in words, something else that islands must share.
constexpr char kConditionMark = '!';

// Sorted by name.
using Model = std::vector<Parameter>;

struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> size;

  [[nodiscard]] int64_t volume() const;
  bool operator==(const Box&) const = default;
};

// A box of one parameter, which each rank of a group holds as a row-major array.
struct Shard {
  uint32_t parameter = 0;
  Box box;
  uint32_t group = 0;
  bool operator==(const Shard&) const = default;
};

struct Layout {
  uint32_t ranks = 0;
  std::vector<std::vector<uint32_t>> groups;  // Sets of ranks that hold the same values.
  std::vector<Shard> shards;                  // Sorted by parameter; they cover the model once.

  [[nodiscard]] bool holds(uint32_t rank, const Shard& shard) const;
  bool operator==(const Layout&) const = default;
};

std::optional<Box> intersection(const Box& a, const Box& b);

// Throws std::invalid_argument unless the layout covers each value of the model exactly once.
void validate(const Model& model, const Layout& layout);

uint64_t identify(const Model& model);
uint64_t identify(const Model& model, const Layout& layout);

// In words, the first way in which a newcomer's model differs from the run's.
std::string first_difference(const Model& newcomer, const Model& run);

}  // namespace zeroband
