// Checks a layout, which may be a peer's, in time that is linear in its description.
#include <algorithm>
#include <functional>
#include <random>
#include <span>
#include <stdexcept>

#include "kernels/digest.h"
#include "layout/layout.h"

namespace zeroband {
namespace {

constexpr size_t kMaxDimensions = 16;
constexpr size_t kMaxCuts = 16;
constexpr int64_t kMaxValues = int64_t{1} << 44;

void require(bool condition, std::string_view otherwise) {
  if (!condition) throw std::invalid_argument(std::string(otherwise));
}

void require(bool condition, std::string_view before, const Parameter& parameter,
             std::string_view after) {
  if (!condition) throw std::invalid_argument(std::string(before) + parameter.name += after);
}

int64_t checked_volume(const Parameter& parameter) {
  require(!parameter.shape.empty() && parameter.shape.size() <= kMaxDimensions, "", parameter,
          " has an unsupported number of dimensions");
  int64_t bound = 1;
  for (const int64_t extent : parameter.shape) {
    require(extent >= 0 && extent <= kMaxValues / bound, "", parameter, " has an impossible shape");
    bound *= std::max<int64_t>(extent, 1);
  }
  return std::ranges::min(parameter.shape) == 0 ? 0 : bound;
}

bool lies_within(const Box& box, const std::vector<int64_t>& shape) {
  if (box.offset.size() != shape.size() || box.size.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.offset[d] < 0 || box.size[d] <= 0 || box.size[d] > shape[d] - box.offset[d]) {
      return false;
    }
  }
  return true;
}

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// The box's volume modulo a prime, after each axis has been stretched at random. Boxes that cover a
// parameter exactly once add up to its volume under any stretching. Others do so with a chance of
// about 2^-57, so no two boxes need be compared.
uint64_t stretched_volume(const Box& box) {
  static const uint64_t seed = mix(std::random_device()(), std::random_device()());
  __uint128_t product = 1;
  for (size_t d = 0; d < box.size.size(); ++d) {
    const auto stretched = [&](int64_t at) {
      return mix(mix(seed, d), static_cast<uint64_t>(at)) % kPrime;
    };
    const int64_t begin = box.offset[d];
    product = product * (stretched(begin + box.size[d]) + kPrime - stretched(begin)) % kPrime;
  }
  return static_cast<uint64_t>(product);
}

void validate_cover(const Parameter& parameter, int64_t volume, std::span<const Shard> shards) {
  uint64_t stretched = 0;
  for (const Shard& shard : shards) {
    require(lies_within(shard.box, parameter.shape), "a shard of ", parameter, " lies outside it");
    volume -= shard.box.volume();
    require(volume >= 0, "shards of ", parameter, " overlap");
    stretched = (stretched + stretched_volume(shard.box)) % kPrime;
  }
  require(volume == 0, "no rank of this island holds part of ", parameter, "");
  const Box whole{std::vector<int64_t>(parameter.shape.size()), parameter.shape};
  require(stretched == stretched_volume(whole), "shards of ", parameter, " overlap");
}

void validate_grid(const Grid& grid, size_t groups) {
  require(grid.cuts.size() <= kMaxCuts && std::ranges::is_sorted(grid.cuts, {}, &Cut::dimension),
          "a grid has too many cuts, or they are not sorted by dimension");
  size_t cells = grid.groups.size();
  for (const Cut& cut : grid.cuts) {
    require(cut.parts > 0 && cells % cut.parts == 0, "a grid does not have a group for each cell");
    cells /= cut.parts;
  }
  require(cells == 1, "a grid does not have a group for each cell");
  require(std::ranges::max(grid.groups) < groups, "a grid names an unknown group of ranks");
}

void validate_rules(const Layout& layout, size_t parameters) {
  for (const Grid& grid : layout.grids) validate_grid(grid, layout.groups.size());
  for (const Rule& rule : layout.rules) {
    require(rule.grid < layout.grids.size(), "a rule names an unknown grid");
    const auto& cuts = layout.grids[rule.grid].cuts;
    require(cuts.empty() || cuts.back().dimension < rule.shape.size(),
            "a rule cuts a dimension that its shape lacks");
  }
  require(layout.rule_of.empty() || layout.rule_of.size() == parameters,
          "the rules are for another number of parameters");
  for (const int32_t rule : layout.rule_of) {
    require(rule >= kNoRule && rule < std::ssize(layout.rules),
            "a parameter names an unknown rule");
  }
}

}  // namespace

size_t validate(const Model& model, const Layout& layout) {
  for (const auto& group : layout.groups) {
    require(!group.empty() && std::ranges::max(group) < layout.ranks &&
                std::ranges::adjacent_find(group, std::greater_equal<>()) == group.end(),
            "a group of ranks is empty, unsorted or outside the island");
  }
  validate_rules(layout, model.parameters.size());
  size_t shards = layout.shards.size();
  auto next = layout.shards.begin();
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    const Parameter& parameter = model.parameters[index];
    const int64_t volume = checked_volume(parameter);
    const auto first = next;
    for (; next != layout.shards.end() && next->parameter == index; ++next) {
      require(next->group < layout.groups.size(), "a shard names an unknown group of ranks");
    }
    if (const Rule* rule = layout.rule_for(index)) {
      require(rule->shape == parameter.shape, "the rule of ", parameter, " is for another shape");
      require(first == next, "", parameter, " has both a rule and a list of shards");
      shards += std::min(layout.grids[rule->grid].groups.size(), static_cast<size_t>(volume));
    } else {
      validate_cover(parameter, volume, {first, next});
    }
  }
  require(next == layout.shards.end(), "shards are not sorted by parameter");
  require(shards <= kMaxShards, "the island cuts the model into " + std::to_string(shards) +
                                    " shards, and the limit is " + std::to_string(kMaxShards));
  return shards;
}

}  // namespace zeroband
