#include "layout/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/digest.h"
#include "layout/shards.h"

namespace zeroband {
namespace {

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
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    for_each_shard(layout, index, [&](const Box& box, uint32_t group) {
      id = mix_all(mix_all(mix(mix(id, index), group), box.offset), box.size);
    });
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
