// What a scenario chooses about a run, its scripts and its network.
#pragma once

#include <set>

#include "clock.h"
#include "protocol/state_version.h"

namespace zeroband::simulation {

constexpr Time kTick = 50ms;
constexpr Time kHeartbeat = 800ms;

struct Conditions {
  size_t islands = 3;
  uint32_t min_islands = 2;
  uint32_t most_ranks = 3;  // Each launch draws its own ranks and sharding.
  bool standalone = false;  // The coordinator has the slot after the islands'.

  bool rounds = true;
  bool gradients = false;  // ddp, or dpu if the policy has an overlap.
  Policy policy{.period_steps = 3, .lr = 0.7F, .momentum = 0.9F};
  bool calls = false;  // After each round, and beside each overlapped one.
  bool yielding_calls = false;
  bool revisions = false;
  uint64_t total_steps = 0;  // Only for DiLoCo.

  Time longest_step = 60ms;
  Time step_time{};  // If set, every step takes just this long.
  Time longest_delay = 20ms;
  Time download_time = 200ms;        // The longest that a chunk of state takes.
  uint64_t frames_per_break = 2000;  // On average; 0 if links break only for a reason.
  Time round_timeout = 10min;
  Time deadline = 30s;  // For an island to get its steps into a round, or to fail.
  std::set<size_t> dial_out_only;
  bool relays = true;      // If not, they have no room for data.
  bool other_run = false;  // Its coordinator is at one of the addresses that islands are given.
  bool verbose = false;

  [[nodiscard]] size_t seed_slot() const { return standalone ? islands : 0; }
  [[nodiscard]] size_t other_run_slot() const { return islands + 1; }
  [[nodiscard]] bool times_out() const { return round_timeout < 1min; }
};

}  // namespace zeroband::simulation
