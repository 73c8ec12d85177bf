// Runs of any kind, under faults of any kind. Once those are over, the run must go on.
#include "scenarios.h"

namespace zeroband::simulation {
namespace {

using Checkpoints = std::vector<std::optional<Checkpoint>>;

void strike(World& world, Checkpoints& checkpoints, Time longest_freeze, Time longest_lag) {
  Dice& dice = world.dice();
  const size_t slot = dice.below(world.sites.size());
  if (!world.sites[slot])
    return world.launch(slot, dice.one_in(2) ? checkpoints[slot] : std::nullopt);
  Site& site = *world.sites[slot];
  if (site.script && site.script->checkpoint()) checkpoints[slot] = site.script->checkpoint();
  switch (dice.below(11)) {
    case 0:
    case 1:
      return world.crash(slot, dice.one_in(2));
    case 2:
      if (!site.frozen()) world.leave(slot);
      return;
    case 3:
      return site.freeze(dice.up_to(longest_freeze));
    case 4:
      if (site.script) {
        const size_t rank = dice.below(site.ranks.size());
        site.freeze(dice.up_to(longest_freeze), rank);
      }
      return;
    case 5:
      world.environment.say(slot, "cut off one way");
      return world.block(slot, dice.below(world.sites.size()));
    case 6:
      return world.split({slot, dice.below(world.sites.size())});
    case 7:
      world.environment.say(slot, "slow");
      if (site.script) site.script->training_until = world.now() + dice.up_to(longest_lag);
      return;
    default:
      world.environment.say(slot, "network healed");
      return world.heal();
  }
}

Conditions random_conditions(Dice& dice, size_t most_islands, bool verbose) {
  Conditions conditions{.islands = 2 + dice.below(most_islands - 1), .verbose = verbose};
  conditions.min_islands = 1 + dice.below(conditions.islands);
  conditions.standalone = dice.one_in(4);
  conditions.rounds = !dice.one_in(6);
  conditions.calls = dice.one_in(4);
  choose_training(conditions, dice);
  conditions.longest_delay = dice.up_to(150ms);
  conditions.round_timeout = dice.one_in(4) ? Time(3s) : Time(10min);
  conditions.download_time = dice.up_to(1s);
  if (conditions.islands > 2 && dice.one_in(4)) conditions.dial_out_only = {1};
  return conditions;
}

void recover(World& world, const Checkpoints& checkpoints) {
  world.environment.say(0, "all faults are over");
  // A later revision can free an island that is stuck, but real runs seldom have one.
  if (world.environment.seed % 4 != 0) world.environment.last_request = world.now();
  world.heal();
  for (size_t slot = 0; slot < world.sites.size(); ++slot) {
    if (!world.sites[slot]) world.launch(slot, checkpoints[slot]);
  }
}

void slow_down(World& world, Time delay, Time longest_step) {
  Environment& environment = world.environment;
  environment.clock.after(delay, environment.clock.spawn(), [&environment, longest_step] {
    environment.conditions.longest_step = longest_step;
  });
}

void survive_faults(uint64_t seed, const Conditions& conditions) {
  World world(seed, conditions);
  Checkpoints checkpoints(world.sites.size());
  world.launch_all();
  for (int fault = 0; fault < 15; ++fault) {
    world.run_for(world.dice().up_to(900ms));
    strike(world, checkpoints, 3 * kHeartbeat, 5s);
  }
  recover(world, checkpoints);
  // An island that was late may enter only with the latest state, which it can never have while
  // rounds come faster than their updates reach it.
  if (conditions.round_timeout < 1min) slow_down(world, 5s, 600ms);
  world.converge();
}

void random_faults(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  survive_faults(seed, random_conditions(dice, 5, verbose));
}

void random_faults_and_revisions(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  Conditions conditions = random_conditions(dice, 5, verbose);
  conditions.rounds = conditions.revisions = true;
  conditions.yielding_calls = seed % 3 == 0;
  survive_faults(seed, conditions);
}

// Short enough to run a million times: a small run, and a few faults soon after its first round.
void brief_faults(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  Conditions conditions = random_conditions(dice, dice.one_in(2) ? 2 : 3, verbose);
  conditions.rounds = true;
  conditions.round_timeout = 10min;
  conditions.revisions = dice.one_in(8);
  conditions.calls = dice.one_in(8);
  conditions.most_ranks = dice.one_in(4) ? 3 : 2;
  conditions.longest_step = 10ms;
  conditions.longest_delay = dice.up_to(10ms);
  conditions.download_time = dice.up_to(30ms);
  conditions.frames_per_break = 300;
  World world(seed, conditions);
  Checkpoints checkpoints(world.sites.size());
  world.launch_all();
  world.run_until([&] { return world.observer(0).state.round > 0; }, "the run does not start");
  for (int fault = 0; fault < 2; ++fault) {
    world.run_for(world.dice().up_to(30ms));
    strike(world, checkpoints, dice.one_in(4) ? 2 * kHeartbeat : 100ms, 100ms);
  }
  world.run_for(world.dice().up_to(30ms));
  recover(world, checkpoints);
  slow_down(world, 100ms, 200ms);  // Or the others would hold many rounds while one is waited for.
  world.converge(1);
  world.run_for(5ms);  // For the scripts to apply that round.
}

}  // namespace

std::vector<Scenario> random_scenarios() {
  return {{"brief_faults", brief_faults},
          {"random_faults", random_faults},
          {"random_faults_and_revisions", random_faults_and_revisions}};
}

}  // namespace zeroband::simulation
