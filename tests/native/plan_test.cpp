// Seeded properties of tiles, shares, striping, link speeds, timed rounds and sync().
#include "diloco/plan.h"

#include <boost/core/lightweight_test.hpp>
#include <cmath>
#include <numeric>
#include <random>

#include "collective/shares.h"
#include "diloco/diloco_schedule.h"
#include "diloco/tuned_plan.h"
#include "layout/tiling.h"
#include "transport/bandwidth_meter.h"
#include "transport/striping.h"

namespace zeroband {
namespace {

using Dice = std::mt19937_64;

// Each parameter is cut along one dimension, and each cut is held by two ranks or by one.
Layout random_layout(const Model& model, Dice& dice) {
  const auto cuts = static_cast<uint32_t>(1 + (dice() % 4));
  const auto copies = static_cast<uint32_t>(1 + (dice() % 2));
  Layout layout{.ranks = cuts * copies};
  for (uint32_t cut = 0; cut < cuts; ++cut) {
    layout.groups.push_back(copies == 1 ? std::vector{cut} : std::vector{cut, cut + cuts});
  }
  for (uint32_t index = 0; index < model.parameters.size(); ++index) {
    const auto& shape = model.parameters[index].shape;
    const size_t along = dice() % shape.size();
    for (uint32_t cut = 0; cut < cuts; ++cut) {
      Box box{std::vector<int64_t>(shape.size()), shape};
      box.offset[along] = shape[along] * cut / cuts;
      box.size[along] = (shape[along] * (cut + 1) / cuts) - box.offset[along];
      if (box.size[along] > 0) layout.shards.push_back({index, box, cut});
    }
  }
  return layout;
}

// For each chunk, which value of which parameter lies at each of its positions.
using Contents = std::map<uint32_t, std::vector<std::pair<uint32_t, uint64_t>>>;

Contents contents_sent(const Model& model, const std::map<uint64_t, Layout>& layouts,
                       uint64_t own) {
  Contents contents;
  for (uint32_t rank = 0; rank < layouts.at(own).ranks; ++rank) {
    const Tiling tiling(model, layouts, own, rank);
    const auto shards = shards_of(layouts.at(own), rank);
    for (const Chunk& chunk : tiling.chunks()) {
      if (tiling.holder(chunk, own) != rank) continue;
      BOOST_TEST(!contents.contains(chunk.id) && chunk.count <= kChunkValues);
      for (const Piece& piece : chunk.pieces) {
        for (const Segment& segment : tiling.segments(piece)) {
          for (size_t i = 0; i < segment.count; ++i) {
            contents[chunk.id].emplace_back(shards[segment.shard].parameter,
                                            segment.in_parameter + i);
          }
        }
      }
    }
  }
  return contents;
}

void each_value_leaves_each_island_once_and_in_the_same_place(Dice& dice) {
  Model model;
  size_t values = 0;
  for (char name = 'a'; name < 'e'; ++name) {
    std::vector<int64_t> shape(1 + (dice() % 3));
    for (int64_t& extent : shape) extent = static_cast<int64_t>(1 + (dice() % 50));
    values += Box{{}, shape}.volume();
    model.parameters.push_back({{name}, shape, static_cast<uint32_t>(dice() % 2)});
  }
  std::map<uint64_t, Layout> layouts;
  for (uint64_t id = 0; id < 3; ++id) validate(model, layouts[id] = random_layout(model, dice));
  const Contents first = contents_sent(model, layouts, 0);
  BOOST_TEST(first == contents_sent(model, layouts, 1) &&
             first == contents_sent(model, layouts, 2));
  std::vector<std::pair<uint32_t, uint64_t>> all;
  for (const auto& [id, chunk] : first) all.insert(all.end(), chunk.begin(), chunk.end());
  std::ranges::sort(all);
  BOOST_TEST(all.size() == values && std::ranges::adjacent_find(all) == all.end());
}

void no_other_shares_are_faster(Dice& dice) {
  std::vector<Uplink> uplinks(3 + (dice() % 5));
  for (Uplink& uplink : uplinks) uplink = {dice() % 4 != 0, static_cast<double>(1 + (dice() % 50))};
  uplinks[0].may_own = true;
  const auto best = balance_shares(uplinks);
  BOOST_TEST(std::abs(std::accumulate(best.begin(), best.end(), 0.0) - 1) < 1e-9);
  std::vector<double> owned(best.size());
  for (uint32_t chunk = 0; chunk < 1000; ++chunk) owned[owner_of(chunk, best)] += 0.001;
  for (size_t to = 0; to < best.size(); ++to) {
    BOOST_TEST(std::abs(owned[to] - best[to]) < 0.01 && (uplinks[to].may_own || owned[to] == 0));
    for (size_t from = 0; uplinks[to].may_own && from < best.size(); ++from) {
      auto other = best;
      other[from] -= best[from] / 10;
      other[to] += best[from] / 10;
      BOOST_TEST(slowest_time(uplinks, other) > slowest_time(uplinks, best) - 1e-9);
    }
  }
}

void the_widest_connections_fill_a_link(Dice& dice) {
  std::vector<double> windows(1 + (dice() % 16));
  for (double& window : windows) window = static_cast<double>(1 + (dice() % 1000));
  const auto bandwidth_delay = static_cast<double>(dice() % 4 == 0 ? 0 : dice() % 3000);
  const auto backlogs = least_backlogs(windows, bandwidth_delay);
  BOOST_TEST(std::ranges::min(backlogs) == 0);  // Or the last frame would never leave.
  double room = 0;
  double narrowest = HUGE_VAL;
  for (size_t i = 0; i < windows.size(); ++i) {
    for (size_t j = 0; j < windows.size(); ++j) {
      BOOST_TEST(windows[i] <= windows[j] || backlogs[i] <= backlogs[j]);
    }
    if (backlogs[i] == kSpare) continue;
    room += windows[i];
    narrowest = std::min(narrowest, windows[i]);
  }
  const bool all_in_use = std::ranges::max(backlogs) != kSpare;
  BOOST_TEST(bandwidth_delay == 0 ? all_in_use : room - narrowest < 2 * bandwidth_delay);
  BOOST_TEST(all_in_use || room >= 2 * bandwidth_delay);
}

void a_link_is_measured_by_its_fastest_stretch_despite_bursts(Dice& dice) {
  constexpr Time kTick{25};
  const uint64_t per_tick = 50'000 + (dice() % 1'000'000);
  BandwidthMeter meter;
  Time now{dice() % 1000};
  const auto send = [&](size_t ticks, uint64_t bytes, size_t ticks_per_burst) {
    for (size_t tick = 1; tick <= ticks; ++tick) {
      meter.sample(now += kTick, tick % ticks_per_burst == 0 ? bytes * ticks_per_burst : 0);
    }
  };
  send(40, 0, 1);
  send(8, per_tick, 1);
  send(40, 0, 1);
  meter.end_operation();
  BOOST_TEST_EQ(meter.bytes_per_second(), 0);

  send(32, per_tick, dice() % 2 == 0 ? 2 : 4);
  send(dice() % 2 * 80, per_tick / 10, 1);  // As when it keeps pace with a slower island.
  meter.end_operation();
  const double speed = static_cast<double>(per_tick) * 40;
  BOOST_TEST_GE(meter.bytes_per_second(), 0.999 * speed);
  // The best window of 16 ticks may have four bursts, and three of the slow ticks after them.
  BOOST_TEST_LE(meter.bytes_per_second(), 1.001 * speed * 16.3 / 16);
}

void at_a_steady_pace_nobody_waits_longer_than_a_step_of_the_slowest(Dice& dice) {
  const Policy policy{.period_steps = 0,
                      .period_seconds = std::uniform_real_distribution(1.0, 600.0)(dice)};
  Outcome outcome{.contributors = std::vector<Contributor>(2 + (dice() % 5))};
  for (Contributor& each : outcome.contributors) {
    each.pace = std::exp(std::uniform_real_distribution(std::log(0.01), std::log(20.0))(dice));
  }
  const RoundPlan plan = next_plan(policy, outcome);
  std::vector<double> times;
  times.reserve(outcome.contributors.size());
  for (const Contributor& each : outcome.contributors) {
    times.push_back(each.pace * static_cast<double>(steps_to_fill(plan, each.pace)));
  }
  const double slowest = std::ranges::max(outcome.contributors, {}, &Contributor::pace).pace;
  BOOST_TEST_LE(std::ranges::max(times) - std::ranges::min(times), slowest);
  BOOST_TEST_LE(std::abs(std::ranges::max(times) - policy.period_seconds), 1.5 * slowest);
}

// The island is far behind the run when it calls sync(), and the other is about to call it too.
void a_sync_waits_for_a_period_from_its_first_round(Dice& dice) {
  const Policy policy{.period_steps = 2 + (dice() % 30), .tuned = true};
  DiLoCoSchedule slow(policy, 1, "slow");
  StateVersion state = slow.version();
  state.plan.probe = 0;
  state.tuning.choice.own_pace = true;
  slow.on_join({.state = state}, false, false);
  slow.count_steps(1, 0);
  slow.sync();
  const auto completes_at = [&](uint64_t step) {
    const Report own{.operation = slow.begin(StepAction::begin_sync, false)};
    const Report other{.operation = Operation{.position = step, .own_steps = step}};
    Outcome outcome{.ballot = step, .state = state};
    judge_round(policy, {.reports = {&own, &other}}, outcome);
    outcome.state.step = step;
    slow.finish(outcome, false);
    return outcome.complete;
  };
  const uint64_t first = 100 + (dice() % 100);
  BOOST_TEST(!completes_at(first));
  BOOST_TEST(!completes_at(first + policy.period_steps));
  BOOST_TEST(completes_at(first + policy.period_steps + 1));
  BOOST_TEST(slow.next(Occasion::land) == StepAction::none);
}

}  // namespace
}  // namespace zeroband

int main() try {
  for (uint64_t seed = 0; seed < 100 && boost::detail::test_errors() == 0; ++seed) {
    zeroband::Dice dice(seed);
    zeroband::each_value_leaves_each_island_once_and_in_the_same_place(dice);
    zeroband::no_other_shares_are_faster(dice);
    zeroband::the_widest_connections_fill_a_link(dice);
    zeroband::a_link_is_measured_by_its_fastest_stretch_despite_bursts(dice);
    zeroband::at_a_steady_pace_nobody_waits_longer_than_a_step_of_the_slowest(dice);
    zeroband::a_sync_waits_for_a_period_from_its_first_round(dice);
    if (boost::detail::test_errors() != 0) std::cout << "FAILED with seed " << seed << '\n';
  }
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
