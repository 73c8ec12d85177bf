// Islands that can all reach one address are one run.
#include "scenarios.h"
#include "violation.h"

namespace zeroband::simulation {
namespace {

// One island cannot reach another, which may have the coordinator. The third reaches both.
void an_island_bridges_two_others(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.min_islands = 3}, verbose);
  const size_t slot = seed % 3;
  world->block(slot, (slot + 1) % 3);
  if (seed % 2 == 0) world->block((slot + 1) % 3, slot);
  world->run_for(2 * kHeartbeat);
  world->converge(10);
}

// The role may go to either end of the cut, and the other end must find it through a third island
// before it is given up.
void the_coordinator_moves_across_a_cut(uint64_t seed, bool verbose) {
  enum Cause : uint8_t { host_dies, host_leaves, host_pauses, all_pause };
  const auto cause = static_cast<Cause>(seed % 4);
  Conditions conditions{.islands = 4, .min_islands = 4, .frames_per_break = 0};
  conditions.longest_delay = 5ms;
  const auto world = running(seed, conditions, verbose);
  world->restarts = false;
  const size_t end = 1 + (seed % 3);
  const size_t other_end = 1 + (end % 3);
  world->block(end, other_end);
  world->block(other_end, end);
  world->run_for(2 * kHeartbeat);
  world->converge();
  const auto adoptions = [&] {
    return world->observer(1).adoptions + world->observer(2).adoptions +
           world->observer(3).adoptions;
  };
  const uint64_t before = adoptions();
  if (cause == host_dies) world->crash(0);
  if (cause == host_leaves) world->leave(0);
  for (size_t slot = 0; slot < 4; ++slot) {
    if (cause == all_pause || (cause == host_pauses && slot == 0)) {
      world->sites[slot]->freeze(kHeartbeat / 2 + kTick);
    }
  }
  world->run_for(2 * kHeartbeat);
  world->converge();
  require(adoptions() == before, "an island that could be reached lost its steps");
}

// Their relays are a standalone coordinator and an island. One dies, and later comes back.
void two_islands_can_only_dial_out(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.islands = conditions.min_islands = 3;
  conditions.standalone = true;
  conditions.dial_out_only = {0, 1};
  const auto world = running(seed, conditions, verbose);
  const size_t relay = 2 + (seed % 2);
  world->crash(relay, seed % 3 == 0);
  world->converge();
  world->launch(relay);
  world->converge();
  world->crash(5 - relay, seed % 5 == 0);
  world->converge();
}

// The one that only dials out cannot be probed, yet nobody waits a heartbeat timeout for it.
void the_coordinator_dies_with_an_island_that_dials_out(uint64_t seed, bool verbose) {
  Conditions conditions{.islands = 3 + (seed % 2), .frames_per_break = 0, .dial_out_only = {2, 3}};
  conditions.min_islands = conditions.islands;
  conditions.longest_step = conditions.longest_delay = 5ms;
  const auto world = running(seed, conditions, verbose);
  world->run_for(2 * kHeartbeat + world->dice().up_to(kHeartbeat));
  world->crash(0);
  world->crash(2);
  const Observer& survivor = world->observer(1);
  const uint64_t round = survivor.state.round;
  world->run_until([&] { return survivor.state.round > round + 1; }, "it waits for the dead",
                   kHeartbeat - kTick);
  world->converge();
}

void another_run_is_at_one_of_the_addresses(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.standalone = seed % 2 == 0, .other_run = true}, verbose);
  world->crash(seed % 3);
  world->launch(seed % 3);
  world->converge();
}

}  // namespace

std::vector<Scenario> route_scenarios() {
  return {{"an_island_bridges_two_others", an_island_bridges_two_others},
          {"the_coordinator_moves_across_a_cut", the_coordinator_moves_across_a_cut},
          {"two_islands_can_only_dial_out", two_islands_can_only_dial_out},
          {"the_coordinator_dies_with_an_island_that_dials_out",
           the_coordinator_dies_with_an_island_that_dials_out},
          {"another_run_is_at_one_of_the_addresses", another_run_is_at_one_of_the_addresses}};
}

}  // namespace zeroband::simulation
