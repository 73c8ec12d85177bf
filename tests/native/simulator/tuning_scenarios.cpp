// Promises of a tuned run.
#include "scenarios.h"

namespace zeroband::simulation {
namespace {

Conditions tuned(uint64_t seed) {
  Dice dice(mix(seed, 1));
  Conditions conditions{.islands = 2 + dice.below(2), .policy = tuned_policy(dice)};
  conditions.min_islands = conditions.islands;
  conditions.yielding_calls = dice.one_in(4);
  conditions.frames_per_break = 0;
  return conditions;
}

void pause(World& world, size_t slot, Time length) {
  world.environment.say(slot, "pauses");
  world.script(slot).training_until = world.now() + length;
}

void islands_that_keep_pace_keep_the_starting_plan(uint64_t seed, bool verbose) {
  Conditions conditions = tuned(seed);
  conditions.policy.period_steps = 9;
  conditions.step_time = 10ms;
  conditions.longest_step = conditions.longest_delay = 5ms;
  const auto world = running(seed, conditions, verbose);
  const uint64_t before = world->observer(0).state.round;
  world->converge(20);
  require(world->observer(0).state.round <= before + 21, "a round lacked an island");
  require(world->all_islands([](const Site& site) {
    const Observer& observer = site.observer;
    return observer.events.count(EventKind::tuned) + observer.events.count(EventKind::late) == 0;
  }),
          "a fast run was not left alone");
}

void an_island_that_pauses_holds_nobody_up_and_loses_nothing(uint64_t seed, bool verbose) {
  const auto world = running(seed, tuned(seed), verbose);
  const size_t slot = world->dice().below(world->conditions().islands);
  const Observer& other = world->observer(slot == 0 ? 1 : 0);
  for (uint64_t times = 1; times <= 3; ++times) {
    world->run_for(world->dice().up_to(300ms));
    pause(*world, slot, 8s);
    world->run_for(4s);
    const uint64_t contributions = other.contributions;
    world->run_for(3s);
    require(other.contributions > contributions, "an island that pauses holds the others up");
    world->run_for(1s);
    world->converge();
    require(world->script(slot).returns >= times, "an island did not keep its steps");
  }
  require(world->all_islands([](const Site& site) { return site.script->losses == 0; }),
          "an island lost its steps");
}

// Even if the end comes during the pause.
void the_last_round_waits_for_an_island_that_is_away(uint64_t seed, bool verbose) {
  Conditions conditions = tuned(seed);
  conditions.total_steps = 60 + (seed % 100);
  const auto world = running(seed, conditions, verbose);
  pause(*world, seed % conditions.islands, world->dice().up_to(12s));
  finish_with_one_model(*world);
  require(world->all_islands([](const Site& site) { return site.script->losses == 0; }),
          "an island lost its steps");
}

void the_plan_follows_the_link(uint64_t seed, bool verbose) {
  Conditions conditions = tuned(seed);
  conditions.policy = {.period_steps = 12,
                       .fragments = 4,
                       .codec_up = CodecId::int8,
                       .codec_down = CodecId::int8,
                       .tuned = true};
  conditions.step_time = 50ms;
  conditions.deadline = 1min;
  conditions.longest_step = conditions.longest_delay = 5ms;
  conditions.verbose = verbose;
  const auto world = std::make_unique<World>(seed, conditions);
  world->launch_all();
  world->converge();
  const auto is_fine = [&] { return world->observer(0).state.plan.codec_up == CodecId::int8; };
  world->throttle(0, 60);
  world->run_until(std::not_fn(is_fine), "a slow link does not get a coarse codec", 2min);
  world->converge(12);
  const size_t changes = world->observer(0).events.count(EventKind::tuned);
  world->converge(20);
  require(world->observer(0).events.count(EventKind::tuned) <= changes + 1, "the plan oscillates");
  world->heal();
  world->run_until(is_fine, "the finer plan does not return");
}

}  // namespace

std::vector<Scenario> tuning_scenarios() {
  return {{"islands_that_keep_pace_keep_the_starting_plan",
           islands_that_keep_pace_keep_the_starting_plan},
          {"an_island_that_pauses_holds_nobody_up_and_loses_nothing",
           an_island_that_pauses_holds_nobody_up_and_loses_nothing},
          {"the_last_round_waits_for_an_island_that_is_away",
           the_last_round_waits_for_an_island_that_is_away},
          {"the_plan_follows_the_link", the_plan_follows_the_link}};
}

}  // namespace zeroband::simulation
