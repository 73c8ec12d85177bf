// Promises of the schedule and the data plane, under any policy.
#include <cmath>

#include "scenarios.h"

namespace zeroband::simulation {
namespace {

// Wherever in a period the total falls, closing rounds share every step of every fragment.
void any_schedule_ends_with_one_model(uint64_t seed, bool verbose) {
  Conditions conditions = any_diloco(seed);
  if (conditions.policy.period_steps == 0) conditions.policy.period_steps = 9;
  conditions.total_steps = 20 + (seed % 11);
  conditions.revisions = seed % 3 == 0;
  const auto world = running(seed, conditions, verbose);
  finish_with_one_model(*world);
  require(world->all_islands([](const Site& site) { return site.script->has_shared_every_step(); }),
          "the final model lacks some steps");
}

// All islands save at one step, often with a round in flight, and come back with other shardings.
void a_run_resumes_from_its_checkpoints(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  if (conditions.policy.period_steps == 0) conditions.policy.period_steps = 9;
  const auto world = running(seed, conditions, verbose);
  const uint64_t step = world->script(0).checkpoint().value().step + 10 + (seed % 7);
  std::map<size_t, Checkpoint> checkpoints;
  world->run_until(
      [&] {
        for (const auto& site : world->sites) {
          const auto& saved = site->script->checkpoint();
          if (saved && saved->step == step) checkpoints.try_emplace(site->slot, *saved);
        }
        return checkpoints.size() == conditions.islands;
      },
      "an island never reaches the step");
  for (size_t slot = 0; slot < conditions.islands; ++slot) world->crash(slot);
  for (const auto& [slot, checkpoint] : checkpoints) world->launch(slot, checkpoint);
  world->converge();
  require(world->all_islands([](const Site& site) { return site.observer.adoptions == 0; }),
          "an island lost the steps of its checkpoint");
}

// Its download takes several rounds, so it has to follow them through the donors' logs.
void a_newcomer_follows_the_log(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.download_time = 600ms;
  const auto world = running(seed, conditions, verbose);
  const size_t slot = world->dice().below(conditions.islands);
  world->crash(slot);
  world->converge(1);
  world->launch(slot);
  world->converge();
}

void calls_run_beside_a_round(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.calls = true;
  conditions.policy.overlap = 1;
  if (!conditions.gradients) conditions.policy.period_steps = 2ULL * conditions.policy.fragments;
  conditions.longest_step = 2ms;
  const auto world = running(seed, conditions, verbose);
  world->run_until([&] { return world->observer(0).concurrent_calls >= 3; },
                   "no call ends before its round");
  world->converge();
}

// The reference would find a NaN in any later state.
void non_finite_weights_are_left_out(uint64_t seed, bool verbose) {
  const auto world = running(seed, any_diloco(seed), verbose);
  world->run_for(world->dice().up_to(200ms));
  const Script& script = world->script(seed % 3);
  world->script(seed % 3).spoil();
  world->converge(4);
  const Values& weights = script.checkpoint().value().weights;
  require(std::ranges::all_of(weights, [](float value) { return std::isfinite(value); }),
          "the island did not go back to the anchor");
}

}  // namespace

std::vector<Scenario> training_scenarios() {
  return {{"any_schedule_ends_with_one_model", any_schedule_ends_with_one_model},
          {"a_run_resumes_from_its_checkpoints", a_run_resumes_from_its_checkpoints},
          {"a_newcomer_follows_the_log", a_newcomer_follows_the_log},
          {"calls_run_beside_a_round", calls_run_beside_a_round},
          {"non_finite_weights_are_left_out", non_finite_weights_are_left_out}};
}

}  // namespace zeroband::simulation
