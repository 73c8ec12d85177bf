#include "toy_model.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "kernels/digest.h"

namespace zeroband::simulation {
namespace {

// Parameters take these shapes in turn.
const std::array<std::vector<int64_t>, 3>& shapes() {
  static const std::array<std::vector<int64_t>, 3> all{{{6, 8}, {13}, {5, 7}}};
  return all;
}
constexpr std::array<size_t, 4> kOffsets{0, 48, 61, 96};

// Group 0 is all ranks, and group r + 1 is rank r. A lone rank holds both halves.
void split(Layout& layout, uint32_t parameter, const Box& whole, size_t dimension) {
  const int64_t parts = std::max(layout.ranks, 2U);
  for (int64_t part = 0; part < parts; ++part) {
    Box box = whole;
    box.offset[dimension] = whole.size[dimension] * part / parts;
    box.size[dimension] = (whole.size[dimension] * (part + 1) / parts) - box.offset[dimension];
    layout.shards.push_back({parameter, box, 1 + (static_cast<uint32_t>(part) % layout.ranks)});
  }
}

}  // namespace

size_t values_in(size_t parameters) {
  return (parameters / shapes().size() * kOffsets.back()) + kOffsets[parameters % shapes().size()];
}

size_t parameter_at(size_t position) {
  const size_t within = position % kOffsets.back();
  const size_t first = position / kOffsets.back() * (kOffsets.size() - 1);
  if (within < kOffsets[1]) return first;
  return first + (within < kOffsets[2] ? 1 : 2);
}

Model toy_model(size_t parameters, uint32_t fragments) {
  Model model;
  for (uint32_t index = 0; index < parameters; ++index) {
    model.parameters.push_back({"weight" + std::to_string(1000 + index),
                                shapes()[index % shapes().size()], index % fragments});
  }
  return model;
}

Layout layout_of(const Model& model, Sharding sharding) {
  using enum Sharding::Kind;
  Layout layout{.ranks = sharding.ranks, .groups = {std::vector<uint32_t>(sharding.ranks)}};
  std::iota(layout.groups[0].begin(), layout.groups[0].end(), 0);
  for (uint32_t rank = 0; rank < sharding.ranks; ++rank) layout.groups.push_back({rank});
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    const auto& shape = model.parameters[index].shape;
    const Box whole{std::vector<int64_t>(shape.size()), shape};
    const auto kind =
        sharding.kind == mixed ? std::array{columns, replicated, rows}[index % 3] : sharding.kind;
    if (kind == rows || kind == columns) {
      split(layout, index, whole, kind == rows ? 0 : shape.size() - 1);
    } else {
      layout.shards.push_back(
          {index, whole, kind == replicated ? 0 : 1 + (index % sharding.ranks)});
    }
  }
  return layout;
}

std::vector<size_t> positions_of(const Model& model, const std::vector<Shard>& shards) {
  std::vector<size_t> positions;
  for (const auto& [parameter, box, group] : shards) {
    const int64_t width = model.parameters[parameter].shape.back();
    const int64_t first_row = box.size.size() == 2 ? box.offset[0] : 0;
    for (int64_t i = 0; i < box.volume(); ++i) {
      const int64_t row = first_row + (i / box.size.back());
      const int64_t column = box.offset.back() + (i % box.size.back());
      positions.push_back(values_in(parameter) + static_cast<size_t>((row * width) + column));
    }
  }
  return positions;
}

float noise(uint64_t seed, size_t position) {
  return (static_cast<float>(mix(seed, position) >> 40) * 0x1p-23F) - 1;
}

bool same_bits(const Values& a, const Values& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

}  // namespace zeroband::simulation
