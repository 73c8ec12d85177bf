#include "layout/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>

#include "kernels/digest.h"

namespace zeroband {
namespace {

constexpr size_t kMaxDimensions = 16;
constexpr int64_t kMaxValues = int64_t{1} << 44;

void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

int64_t checked_volume(const Parameter& parameter) {
  require(!parameter.shape.empty() && parameter.shape.size() <= kMaxDimensions,
          parameter.name + " has an unsupported number of dimensions");
  int64_t volume = 1;
  for (const int64_t extent : parameter.shape) {
    require(extent >= 0 && extent <= kMaxValues / std::max<int64_t>(volume, 1),
            parameter.name + " has an impossible shape");
    volume *= extent;
  }
  return volume;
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

void validate_cover(const Parameter& parameter, std::span<const Shard> shards) {
  int64_t uncovered = checked_volume(parameter);
  for (size_t i = 0; i < shards.size(); ++i) {
    require(lies_within(shards[i].box, parameter.shape),
            "a shard of " + parameter.name + " lies outside it");
    for (const Shard& earlier : shards.first(i)) {
      if (intersection(earlier.box, shards[i].box)) {
        throw std::invalid_argument("shards of " + parameter.name + " overlap");
      }
    }
    uncovered -= shards[i].box.volume();
  }
  require(uncovered == 0, "no rank of this island holds part of " + parameter.name);
}

template <class Numbers>
uint64_t mix_all(uint64_t seed, const Numbers& numbers) {
  for (const auto number : numbers) seed = mix(seed, static_cast<uint64_t>(number));
  return mix(seed, numbers.size());
}

std::string shape_text(const Parameter& parameter) {
  std::string text;
  for (const int64_t extent : parameter.shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  }
  return "[" + text + "]";
}

}  // namespace

int64_t Box::volume() const {
  return std::accumulate(size.begin(), size.end(), int64_t{1}, std::multiplies<>());
}

bool Layout::holds(uint32_t rank, const Shard& shard) const {
  return std::ranges::find(groups[shard.group], rank) != groups[shard.group].end();
}

std::optional<Box> intersection(const Box& a, const Box& b) {
  Box common;
  for (size_t d = 0; d < a.size.size(); ++d) {
    const int64_t begin = std::max(a.offset[d], b.offset[d]);
    const int64_t end = std::min(a.offset[d] + a.size[d], b.offset[d] + b.size[d]);
    if (end <= begin) return std::nullopt;
    common.offset.push_back(begin);
    common.size.push_back(end - begin);
  }
  return common;
}

void validate(const Model& model, const Layout& layout) {
  for (const auto& group : layout.groups) {
    require(!group.empty() && std::ranges::max(group) < layout.ranks &&
                std::ranges::adjacent_find(group, std::greater_equal<>()) == group.end(),
            "a group of ranks is empty, unsorted or outside the island");
  }
  auto next = layout.shards.begin();
  for (size_t index = 0; index < model.parameters.size(); ++index) {
    const auto first = next;
    for (; next != layout.shards.end() && next->parameter == index; ++next) {
      require(next->group < layout.groups.size(), "a shard names an unknown group of ranks");
    }
    validate_cover(model.parameters[index], {first, next});
  }
  require(next == layout.shards.end(), "shards are not sorted by parameter");
}

uint64_t identify(const Model& model) {
  uint64_t id = model.generation;
  for (const Parameter& parameter : model.parameters) {
    id = mix(mix_all(mix(id, parameter.name), parameter.shape), parameter.fragment);
  }
  return id;
}

uint64_t identify(const Model& model, const Layout& layout) {
  uint64_t id = mix(identify(model), layout.ranks);
  for (const auto& group : layout.groups) id = mix_all(id, group);
  for (const Shard& shard : layout.shards) {
    id = mix_all(mix_all(mix(mix(id, shard.parameter), shard.group), shard.box.offset),
                 shard.box.size);
  }
  return id;
}

std::string first_difference(const Model& newcomer, const Model& run) {
  if (newcomer.generation != run.generation) {
    return "it has model number " + std::to_string(newcomer.generation) +
           " of its script, and the run has number " + std::to_string(run.generation);
  }
  const auto [ours, theirs] = std::ranges::mismatch(newcomer.parameters, run.parameters,
                                                    [](const Parameter& a, const Parameter& b) {
                                                      return a.name == b.name && a.shape == b.shape;
                                                    });
  const bool ours_ended = ours == newcomer.parameters.end();
  const bool theirs_ended = theirs == run.parameters.end();
  if (ours_ended && theirs_ended) return "its parameters fall into other fragments";
  if (!ours_ended && !theirs_ended && ours->name == theirs->name) {
    return "parameter " + ours->name + " has shape " + shape_text(*ours) + " here and " +
           shape_text(*theirs) + " in the run";
  }
  std::string text = theirs_ended || (!ours_ended && ours->name < theirs->name)
                         ? "parameter " + ours->name + " is trained here but not in the run"
                         : "parameter " + theirs->name + " is trained in the run but not here";
  if ((!ours_ended && ours->paired) || (!theirs_ended && theirs->paired)) {
    text +=
        " (a plain tensor on several ranks may be a replica or a shard, so it is paired rank with "
        "rank and the islands must have one shape; DDP, FSDP and DTensor lift that limit)";
  }
  return text;
}

}  // namespace zeroband
