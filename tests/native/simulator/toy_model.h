// The model that simulated scripts train. Its values lie end to end, parameter by parameter, so a
// revision that adds a parameter only makes the array longer.
#pragma once

#include <vector>

#include "layout/layout.h"

namespace zeroband::simulation {

using Values = std::vector<float>;

// In ddp and dpu the anchor is the weights, and the momentum is that of the script's optimizer.
struct State {
  Values anchor;
  Values momentum;
};

struct Sharding {
  enum class Kind : uint8_t { replicated, rows, columns, whole_parameters, mixed };
  static constexpr uint64_t kKinds = 5;

  uint32_t ranks = 1;
  Kind kind = Kind::replicated;
};

constexpr size_t kFirstParameters = 3;

size_t values_in(size_t parameters);
size_t parameter_at(size_t position);
inline uint32_t fragment_at(size_t position, uint32_t fragments) {
  return static_cast<uint32_t>(parameter_at(position) % fragments);
}

Model toy_model(size_t parameters, uint32_t fragments);
Layout layout_of(const Model& model, Sharding sharding);
// Where each value of these shards, in their order, lies in the whole model.
std::vector<size_t> positions_of(const Model& model, const std::vector<Shard>& shards);

// Between -1 and 1.
float noise(uint64_t seed, size_t position);
bool same_bits(const Values& a, const Values& b);

}  // namespace zeroband::simulation
