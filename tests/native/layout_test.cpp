// Layouts by rule: against listed shards and a plain tiling, and as input from a peer.
#include <sys/mman.h>

#include <boost/core/lightweight_test.hpp>
#include <numeric>
#include <random>
#include <utility>

#include "codec/codec.h"
#include "layout/tiling.h"

namespace zeroband {
namespace {

using Dice = std::mt19937_64;
using Layouts = std::map<uint64_t, Layout>;

uint32_t roll(Dice& dice, size_t sides) { return static_cast<uint32_t>(dice() % sides); }

Box whole_of(const std::vector<int64_t>& shape) {
  return {std::vector<int64_t>(shape.size()), shape};
}

std::optional<Box> intersection(Box a, const Box& b) {
  for (size_t d = 0; d < a.size.size(); ++d) {
    const int64_t end = std::min(a.offset[d] + a.size[d], b.offset[d] + b.size[d]);
    a.offset[d] = std::max(a.offset[d], b.offset[d]);
    a.size[d] = end - a.offset[d];
    if (a.size[d] <= 0) return std::nullopt;
  }
  return a;
}

// The empty ones too.
std::vector<Box> cells_of(const std::vector<int64_t>& shape, const std::vector<Cut>& cuts) {
  std::vector<Box> cells{whole_of(shape)};
  for (const auto& [along, parts] : cuts) {
    std::vector<Box> finer;
    for (const Box& cell : cells) {
      const int64_t step = (cell.size[along] + parts - 1) / parts;
      for (int64_t part = 0; std::cmp_less(part, parts); ++part) {
        Box& box = finer.emplace_back(cell);
        box.offset[along] += part * step;
        box.size[along] = std::clamp<int64_t>(cell.size[along] - (part * step), 0, step);
      }
    }
    cells = std::move(finer);
  }
  return cells;
}

// The same layout twice: with rules for most parameters, and with every shard listed.
std::pair<Layout, Layout> random_layout(const Model& model, Dice& dice) {
  Layout listed{.ranks = 1 + roll(dice, 4)};
  for (uint32_t set = 1; set < 1U << listed.ranks; ++set) {
    auto& group = listed.groups.emplace_back();
    for (uint32_t rank = 0; rank < listed.ranks; ++rank) {
      if ((set >> rank & 1U) != 0) group.push_back(rank);
    }
  }
  std::ranges::shuffle(listed.groups, dice);
  Layout ruled = listed;
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    const auto& shape = model.parameters[index].shape;
    auto rule = std::ranges::find(ruled.rules, shape, &Rule::shape);
    if (rule == ruled.rules.end() || roll(dice, 3) == 0) {
      Grid grid{.cuts = std::vector<Cut>(roll(dice, 4))};
      for (Cut& cut : grid.cuts) cut = {roll(dice, shape.size()), 1 + roll(dice, 4)};
      std::ranges::sort(grid.cuts, {}, &Cut::dimension);
      grid.groups.resize(cells_of(shape, grid.cuts).size());
      for (uint32_t& group : grid.groups) group = roll(dice, ruled.groups.size());
      rule =
          ruled.rules.insert(ruled.rules.end(), {shape, static_cast<uint32_t>(ruled.grids.size())});
      ruled.grids.push_back(grid);
    }
    const Grid& grid = ruled.grids[rule->grid];
    std::vector<Shard> shards;
    const auto cells = cells_of(shape, grid.cuts);
    for (size_t cell = 0; cell < cells.size(); ++cell) {
      if (cells[cell].volume() > 0) shards.push_back({index, cells[cell], grid.groups[cell]});
    }
    const bool by_rule = roll(dice, 5) != 0;
    ruled.rule_of.push_back(by_rule ? static_cast<int32_t>(rule - ruled.rules.begin()) : kNoRule);
    if (!by_rule) {
      std::ranges::shuffle(shards, dice);
      ruled.shards.insert(ruled.shards.end(), shards.begin(), shards.end());
    }
    listed.shards.insert(listed.shards.end(), shards.begin(), shards.end());
  }
  return {ruled, listed};
}

// Chunk id, fragment, groups, parameter, and the position and count of each run of values.
using Run = std::tuple<uint32_t, uint32_t, std::vector<uint32_t>, uint32_t, uint64_t, size_t>;

std::vector<Run> runs_of(const Model& model, const Layouts& layouts, uint64_t own, uint32_t rank) {
  const Tiling tiling(model, layouts, own, rank);
  const auto shards = shards_of(layouts.at(own), rank);
  std::vector<Run> runs;
  for (const Chunk& chunk : tiling.chunks()) {
    for (const Piece& piece : chunk.pieces) {
      for (const Segment& segment : tiling.segments(piece)) {
        const Shard& shard = shards.at(segment.shard);
        const Segment within = segments_of(shard.box, static_cast<int64_t>(segment.in_shard), 1,
                                           shard.box, model.parameters[shard.parameter].shape)[0];
        BOOST_TEST_EQ(within.in_parameter, segment.in_parameter);
        runs.emplace_back(chunk.id, chunk.fragment, chunk.groups, shard.parameter,
                          segment.in_parameter, segment.count);
      }
    }
  }
  return runs;
}

using Holders = std::pair<uint32_t, std::vector<uint32_t>>;  // A fragment, and the groups.

// By comparing every pair of listed shards.
std::map<Holders, std::vector<Shard>> plain_tiles(const Model& model, const Layouts& layouts) {
  std::map<Holders, std::vector<Shard>> tiles;
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    using Cells = std::vector<std::pair<Box, std::vector<uint32_t>>>;
    Cells cells{{whole_of(model.parameters[index].shape), {}}};
    for (const auto& [id, layout] : layouts) {
      for (const auto& [box, groups] : std::exchange(cells, {})) {
        for (const Shard& shard : layout.shards) {
          const auto common =
              shard.parameter == index ? intersection(box, shard.box) : std::nullopt;
          if (common) cells.emplace_back(*common, groups).second.push_back(shard.group);
        }
      }
    }
    for (const auto& [box, groups] : cells) {
      tiles[{model.parameters[index].fragment, groups}].push_back({index, box});
    }
  }
  return tiles;
}

std::vector<Run> plain_runs(const Model& model, const Layouts& layouts, uint64_t own,
                            uint32_t rank) {
  const auto position = std::distance(layouts.begin(), layouts.find(own));
  std::vector<Run> runs;
  uint32_t chunks = 0;
  for (const auto& [holders, tiles] : plain_tiles(model, layouts)) {
    const bool held =
        std::ranges::count(layouts.at(own).groups[holders.second[position]], rank) > 0;
    size_t room = 0;
    for (const auto& [index, box, unused] : tiles) {
      for (int64_t first = 0; first < box.volume();) {
        if (room < kBlockValues) room = kChunkValues, ++chunks;
        const size_t count = std::min<size_t>(box.volume() - first, room - (room % kBlockValues));
        for (const auto& run : segments_of(box, first, count, box, model.parameters[index].shape)) {
          if (!held) break;
          runs.emplace_back(chunks - 1, holders.first, holders.second, index, run.in_parameter,
                            run.count);
        }
        first += static_cast<int64_t>(count);
        room -= count;
      }
    }
  }
  return runs;
}

void rules_give_the_ids_shards_and_chunks_of_listed_shards(Dice& dice) {
  const std::vector<std::vector<int64_t>> shapes{{1 + roll(dice, 400'000)},
                                                 {1 + roll(dice, 9), 1 + roll(dice, 90'000)},
                                                 {roll(dice, 6), 1 + roll(dice, 6), 5}};
  Model model;
  for (char name = 'a'; name < 'k'; ++name) {
    model.parameters.push_back({{name}, shapes[roll(dice, shapes.size())], roll(dice, 2)});
  }
  Layouts ruled;
  Layouts listed;
  for (uint32_t count = 1 + roll(dice, 3); count > 0; --count) {
    const auto [by_rule, by_list] = random_layout(model, dice);
    BOOST_TEST_GE(validate(model, by_rule), validate(model, by_list));
    ruled[identify(model, by_rule)] = by_rule;
    listed[identify(model, by_list)] = by_list;
  }
  for (const auto& [id, layout] : listed) {
    const uint32_t rank = roll(dice, layout.ranks);
    BOOST_TEST(shards_of(ruled.at(id), rank) == shards_of(layout, rank));
    const auto expected = plain_runs(model, listed, id, rank);
    BOOST_TEST(runs_of(model, ruled, id, rank) == expected);
    BOOST_TEST(runs_of(model, listed, id, rank) == expected);
  }
}

std::string flaw_in(const Model& model, const Layout& layout) try {
  validate(model, layout);
  return "";
} catch (const std::invalid_argument& error) {
  return error.what();
}

// The volumes still add up.
void a_shard_that_is_moved_is_found(Dice& dice) {
  const Model model{{{"w", {2 + roll(dice, 9), 2 + roll(dice, 9), 2 + roll(dice, 9)}}}};
  Layout layout = random_layout(model, dice).second;
  Box& box = layout.shards[roll(dice, layout.shards.size())].box;
  const size_t along = roll(dice, 3);
  const int64_t moved = roll(dice, model.parameters[0].shape[along] - box.size[along] + 1);
  const bool stays = std::exchange(box.offset[along], moved) == moved;
  BOOST_TEST_EQ(flaw_in(model, layout), stays ? "" : "shards of w overlap");
}

// Every parameter has one shape, and is cut along one dimension with a part to each rank.
std::pair<Model, Layout> evenly(size_t parameters, const std::vector<int64_t>& shape, Cut cut) {
  Layout layout{.ranks = cut.parts,
                .grids = {{{cut}}},
                .rules = {{shape, 0}},
                .rule_of = std::vector<int32_t>(parameters)};
  for (uint32_t rank = 0; rank < cut.parts; ++rank) {
    layout.groups.push_back({rank});
    layout.grids[0].groups.push_back(rank);
  }
  return {{std::vector<Parameter>(parameters, {"w", shape})}, layout};
}

void bad_rules_are_refused() {
  const auto check = [](std::string_view complaint, const std::function<void(Layout&)>& spoil) {
    auto [model, layout] = evenly(2, {6, 4}, {0, 2});
    BOOST_TEST_EQ(flaw_in(model, layout), "");
    spoil(layout);
    const std::string flaw = flaw_in(model, layout);
    if (flaw.find(complaint) == std::string::npos) BOOST_TEST_EQ(flaw, complaint);
  };
  check("each cell", [](Layout& bad) { bad.grids[0].cuts[0].parts = 0; });
  check("each cell", [](Layout& bad) { bad.grids[0].cuts[0].parts = UINT32_MAX; });
  check("each cell", [](Layout& bad) { bad.grids[0] = {std::vector<Cut>(4, {0, 65'536}), {}}; });
  check("too many cuts", [](Layout& bad) { bad.grids[0].cuts.resize(1000); });
  check("not sorted", [](Layout& bad) { bad.grids[0].cuts = {{1, 1}, {0, 2}}; });
  check("unknown group", [](Layout& bad) { bad.grids[0].groups[1] = 2; });
  check("shape lacks", [](Layout& bad) { bad.grids[0].cuts[0].dimension = 2; });
  check("unknown grid", [](Layout& bad) { bad.rules[0].grid = 1; });
  check("another shape", [](Layout& bad) { bad.rules[0].shape = {4, 6}; });
  check("unknown rule", [](Layout& bad) { bad.rule_of[1] = 1; });
  check("unknown rule", [](Layout& bad) { bad.rule_of[1] = -2; });
  check("number of parameters", [](Layout& bad) { bad.rule_of.pop_back(); });
  check("holds part of w", [](Layout& bad) { bad.rule_of[1] = kNoRule; });
  check("both a rule", [](Layout& bad) { bad.shards = {{0, whole_of({6, 4}), 0}}; });
}

void short_rules_cannot_ask_for_unbounded_work() {
  const auto [many, fine] = evenly(10'000, {10'000}, {0, 10'000});
  BOOST_TEST(flaw_in(many, fine).starts_with("the island cuts the model into 100000000 shards"));
  const auto [square, rows] = evenly(1, {1 << 20, 1 << 20}, {0, 4096});
  const Layouts crossed{{1, rows}, {2, evenly(1, {1 << 20, 1 << 20}, {1, 4096}).second}};
  BOOST_TEST_THROWS(Tiling(square, crossed, 1, 0), std::invalid_argument);
}

// Each value of a sparse tensor is marked in the whole and in a shard, and sought through the
// tiling.
void a_tensor_of_over_four_billion_values_is_tiled() {
  constexpr int64_t kRows = 70'001;
  constexpr int64_t kColumns = 65'537;
  const auto [model, columns] = evenly(1, {kRows, kColumns}, {1, 2});
  const Layouts layouts{{1, columns}, {2, evenly(1, {kRows, kColumns}, {0, 3}).second}};
  const std::vector<int64_t> marked_rows{0, 32'767, 32'768, 65'535, 65'536, kRows - 1};
  int64_t values = 0;
  size_t marks = 0;
  for (const uint32_t rank : {0, 1}) {
    const Box box = shards_of(columns, rank).at(0).box;
    BOOST_TEST_GT(box.volume(), INT32_MAX);
    const size_t bytes = box.volume() * sizeof(int64_t);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::runtime_error("cannot map a sparse tensor");
    const std::span shard(static_cast<int64_t*>(memory), box.volume());
    for (const int64_t row : marked_rows) {
      const auto line = shard.subspan(row * box.size[1], box.size[1]);
      std::iota(line.begin(), line.end(), (row * kColumns) + box.offset[1]);
    }
    const Tiling tiling(model, layouts, 1, rank);
    for (const Chunk& chunk : tiling.chunks()) {
      for (const Segment& segment : tiling.segments(chunk.pieces.at(0))) {
        values += static_cast<int64_t>(segment.count);
        if (std::ranges::count(marked_rows, segment.in_parameter / kColumns) == 0) continue;
        for (size_t i = 0; i < segment.count; ++i) {
          marks += std::cmp_equal(shard[segment.in_shard + i], segment.in_parameter + i) ? 1 : 0;
        }
      }
    }
    munmap(memory, bytes);
  }
  BOOST_TEST_EQ(values, kRows * kColumns);
  BOOST_TEST_EQ(marks, marked_rows.size() * kColumns);
}

}  // namespace
}  // namespace zeroband

// With any argument, only the test of a huge tensor runs.
int main(int count, char** /*words*/) try {
  if (count > 1) {
    zeroband::a_tensor_of_over_four_billion_values_is_tiled();
    return boost::report_errors();
  }
  for (uint64_t seed = 0; seed < 200 && boost::detail::test_errors() == 0; ++seed) {
    zeroband::Dice dice(seed);
    zeroband::rules_give_the_ids_shards_and_chunks_of_listed_shards(dice);
    zeroband::a_shard_that_is_moved_is_found(dice);
    if (boost::detail::test_errors() != 0) std::cout << "FAILED with seed " << seed << '\n';
  }
  zeroband::bad_rules_are_refused();
  zeroband::short_rules_cannot_ask_for_unbounded_work();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
