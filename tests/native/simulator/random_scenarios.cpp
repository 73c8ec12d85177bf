// Runs of any kind, under faults of any kind. Once those are over, the run must go on.
#include "scenarios.h"

namespace zeroband::simulation {
namespace {

using Checkpoints = std::vector<std::vector<Checkpoint>>;  // By slot.

// Any checkpoint of the slot's may be used, or be damaged, or have only its weights loaded.
void relaunch(World& world, size_t slot, const Checkpoints& checkpoints) {
  Dice& dice = world.dice();
  const std::vector<Checkpoint>& saved = checkpoints[slot];
  if (saved.empty()) return world.launch(slot);
  Checkpoint checkpoint = dice.one_in(3) ? saved[dice.below(saved.size())] : saved.back();
  checkpoint.damaged = dice.one_in(8);
  checkpoint.weights_only =
      !checkpoint.damaged && dice.one_in(8) && checkpoint.parameters == kFirstParameters;
  world.launch(slot, checkpoint);
}

void save(const Site& site, Checkpoints& checkpoints) {
  if (site.script && site.script->checkpoint())
    checkpoints[site.slot].push_back(site.script->checkpoint().value());
}

void cause_outage(World& world, Checkpoints& checkpoints) {
  for (size_t slot = 0; slot < world.conditions().islands; ++slot) {
    if (!world.sites[slot]) continue;
    save(*world.sites[slot], checkpoints);
    world.crash(slot, world.dice().one_in(2));
  }
}

void strike(World& world, Checkpoints& checkpoints, Time longest_freeze, Time longest_lag) {
  Dice& dice = world.dice();
  const size_t slot = dice.below(world.sites.size());
  if (!world.sites[slot])
    return dice.one_in(2) ? relaunch(world, slot, checkpoints) : world.launch(slot);
  Site& site = *world.sites[slot];
  save(site, checkpoints);
  switch (dice.below(16)) {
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
    case 8:
      if (site.script) site.terminate();
      return;
    case 9:
      return world.throttle(slot, static_cast<double>(10 << dice.below(8)));
    case 10:
      world.environment.say(slot, "has a slow hello");
      world.environment.hello_times[slot] = dice.up_to(longest_freeze);
      return;
    case 11:
      if (site.script) site.script->blow_up();
      return;
    case 12:
      return dice.one_in(2) ? cause_outage(world, checkpoints) : world.heal();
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
  if (conditions.standalone && dice.one_in(4)) conditions.dial_out_only = {0, 1};
  conditions.relays = conditions.dial_out_only.size() > 1 || !dice.one_in(4);
  conditions.other_run = dice.one_in(8);
  return conditions;
}

void recover(World& world, const Checkpoints& checkpoints) {
  world.environment.say(0, "all faults are over");
  // A later revision can free an island that is stuck, but real runs seldom have one.
  if (world.environment.seed % 4 != 0) world.environment.last_request = world.now();
  world.heal();
  for (size_t slot = 0; slot < world.sites.size(); ++slot) {
    if (!world.sites[slot]) relaunch(world, slot, checkpoints);
  }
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
  world.converge();
  if (!conditions.rounds || conditions.gradients || conditions.revisions || seed % 4 != 0) return;
  damage_is_repaired(world, world.dice().below(conditions.islands), false);
}

void random_faults(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  Conditions conditions = random_conditions(dice, 5, verbose);
  if (!conditions.gradients && dice.one_in(16)) {  // The period is longer than the round timeout.
    conditions.policy.fragments = 1;
    conditions.policy.period_steps = dice.one_in(2) ? 32 : 0;
    conditions.policy.period_seconds = conditions.policy.period_steps == 0 ? 4 : 0;
    conditions.step_time = 125ms;
    conditions.round_timeout = 3s;
    conditions.deadline = 1min;
  }
  survive_faults(seed, conditions);
}

void random_faults_and_revisions(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  Conditions conditions = random_conditions(dice, 5, verbose);
  conditions.rounds = conditions.revisions = true;
  conditions.yielding_calls = seed % 3 == 0;
  survive_faults(seed, conditions);
}

// Plans change, and late islands are left out and come back, while all else goes wrong too.
void random_faults_while_tuning(uint64_t seed, bool verbose) {
  Dice dice(~seed);
  Conditions conditions = random_conditions(dice, 4, verbose);
  conditions.rounds = true;
  conditions.gradients = false;
  conditions.policy = tuned_policy(dice);
  conditions.calls = dice.one_in(8);
  conditions.yielding_calls = dice.one_in(4);
  conditions.revisions = dice.one_in(4);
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

  world.converge(1);
  world.run_for(5ms);  // For the scripts to apply that round.
}

}  // namespace

std::vector<Scenario> random_scenarios() {
  return {{"brief_faults", brief_faults},
          {"random_faults", random_faults},
          {"random_faults_while_tuning", random_faults_while_tuning},
          {"random_faults_and_revisions", random_faults_and_revisions}};
}

}  // namespace zeroband::simulation
