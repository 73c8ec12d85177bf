// Trained work wins, damage is found, and bad updates are kept out.
#include "scenarios.h"
#include "violation.h"

namespace zeroband::simulation {
namespace {

Checkpoint train_up_to(World& world, uint64_t work) {
  const std::optional<Checkpoint>& saved = world.script(0).checkpoint();
  world.run_until([&] { return saved && saved->schedule.version.work >= work; }, "no progress");
  return saved.value();
}

void crash_all(World& world) {
  for (size_t slot = 0; slot < world.conditions().islands; ++slot)
    world.crash(slot, world.dice().one_in(2));
}

void require_history(const World& world, const StateVersion& trained) {
  require(world.all_islands([&](const Site& site) {
    return site.observer.state.history == trained.history &&
           site.observer.state.work > trained.work;
  }),
          "the trained model was lost");
}

// It replaces their history, unless they have done more work by then.
void a_checkpoint_comes_after_fresh_islands(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.islands = 3;
  conditions.min_islands = 2;
  conditions.standalone = seed % 3 == 0;
  const bool too_late = seed % 4 == 0;
  const auto world = running(seed, conditions, verbose);
  world->restarts = false;
  const Checkpoint checkpoint = train_up_to(*world, too_late ? 20 : 200);
  const StateVersion& trained = checkpoint.schedule.version;
  crash_all(*world);
  world->run_for(2 * kHeartbeat);
  const size_t last = 1 + (seed % 2);
  for (const size_t slot : {size_t{0}, 3 - last}) world->launch(slot);
  world->converge(1);
  if (too_late) train_up_to(*world, trained.work + 1);
  world->launch(last, checkpoint);
  if (too_late) {
    return world->run_until(
        [&] { return world->observer(last).halted.cause == Cause::unrelated_history; },
        "a lesser checkpoint of another history is not refused");
  }
  world->converge();
  require_history(*world, trained);
  require(has_logged(world->observer(0), EventKind::state_replaced), "the log does not say so");
}

// They wait, and an older checkpoint of the run is enough for them to go on.
void the_only_holder_dies_while_newcomers_fetch(uint64_t seed, bool verbose) {
  Conditions conditions{.min_islands = 1 + static_cast<uint32_t>(seed % 2),
                        .standalone = seed % 3 == 0,
                        .download_time = 2s};
  conditions.policy.fragments = 2;
  conditions.policy.period_steps = 6;
  const auto world = running(seed, conditions, verbose);
  world->restarts = false;
  const Checkpoint checkpoint = train_up_to(*world, 20);
  for (const size_t slot : {1, 2}) world->crash(slot);
  world->converge(2);
  for (const size_t slot : {1, 2}) world->launch(slot);
  world->run_until([&] { return world->observer(1).fetching() || world->observer(2).fetching(); },
                   "nobody fetches");
  world->run_for(world->dice().up_to(500ms));
  seed % 5 == 0 ? world->leave(0) : world->crash(0, seed % 5 == 1);
  world->run_for(4s);
  require(world->all_islands([](const Site& site) {
    return !site.observer.joined && site.observer.blocked.cause == Cause::state_lost;
  }),
          "the newcomers do not wait for the trained state");
  require(has_logged(world->observer(1), EventKind::state_lost, "not starting afresh"),
          "the log does not say so");
  world->launch(0, checkpoint);
  world->converge();
  require_history(*world, checkpoint.schedule.version);
}

// Whether they come with the others, or after those have started but before their first round.
void loaded_weights_beat_fresh_ones(uint64_t seed, bool verbose) {
  Conditions conditions = any_diloco(seed);
  const bool comes_late = seed % 2 == 0;
  conditions.min_islands = comes_late ? 2 : 3;
  conditions.step_time = 250ms;
  conditions.verbose = verbose;
  if (comes_late) conditions.policy = {.period_steps = 12, .lr = 0.7F};
  World world(seed, conditions);
  const size_t loader = 1 + ((seed / 2) % 2);
  for (const size_t slot : {size_t{0}, 3 - loader}) world.launch(slot);
  if (comes_late) world.run_until([&] { return world.observer(0).joined; }, "no start");
  world.launch(loader, Checkpoint{.weights = Values(values_in(kFirstParameters), 0.25F),
                                  .weights_only = true});
  world.converge(1);
  require(world.observer(loader).adoptions == 0 && world.observer(0).adoptions > 0,
          "fresh weights won");
}

// It no longer waits for the slow link, and so takes more steps than the other two together.
void a_lone_island_outruns_the_others(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.islands = conditions.min_islands = 3;
  conditions.policy.codec_up = conditions.policy.codec_down = CodecId::fp32;
  conditions.longest_step = 20ms;
  conditions.verbose = verbose;
  World world(seed, conditions);
  world.launch_all();
  world.converge();
  const size_t lone = seed % 3;
  const Observer& other = world.observer((lone + 1) % 3);
  const uint64_t adoptions = other.adoptions;
  for (size_t slot = 0; slot < 3; ++slot) world.throttle(slot, 400);
  world.split({lone});
  world.run_for(8s);
  require(world.observer(lone).state.work > other.state.work, "the lone island is not ahead");
  world.environment.blocked.clear();
  world.run_until([&] { return world.observer(lone).fetching() || other.fetching(); },
                  "the split does not heal");
  world.heal();
  world.converge();
  require(other.adoptions == adoptions, "the lone island won");
}

// With no sound copy the run waits. One may come later, and may be older.
void a_checkpoint_is_damaged(uint64_t seed, bool verbose) {
  Conditions conditions = any_diloco(seed);
  conditions.min_islands = 1 + (seed % 2);
  const auto world = running(seed, conditions, verbose);
  world->restarts = false;
  const Checkpoint older = train_up_to(*world, 20);
  const Checkpoint newer = train_up_to(*world, 40);
  Checkpoint damaged = newer;
  damaged.damaged = true;
  crash_all(*world);
  world->launch(0, damaged);
  if (seed % 3 != 0) {
    world->run_for(1s);
    world->launch(1, seed % 3 == 1 ? std::optional(damaged) : std::nullopt);
    world->run_for(3s);
    require(world->all_islands([](const Site& site) {
      return !site.observer.joined && site.observer.blocked.cause == Cause::state_lost;
    }),
            "a run starts without the trained state");
  }
  const Checkpoint& sound = seed % 4 < 2 ? older : newer;
  world->launch(2, sound);
  world->converge();
  require_history(*world, sound.schedule.version);
  require(world->observer(2).adoptions == 0, "the sound state was replaced");
}

// Its seals show which island it is. Without those a majority decides, and two islands both stop.
void memory_is_damaged(uint64_t seed, bool verbose) {
  Conditions conditions = any_diloco(seed);
  conditions.islands = conditions.min_islands = 2 + (seed % 2);
  const bool resealed = seed % 3 == 0;
  if (resealed) conditions.most_ranks = 1;  // Or its replicas might give it away.
  const auto world = running(seed, conditions, verbose);
  world->restarts = false;
  const size_t slot = world->dice().below(conditions.islands);
  const Observer& sound = world->observer((slot + 1) % conditions.islands);
  const uint64_t adoptions = sound.adoptions;
  if (resealed && conditions.islands == 2) {
    world->run_until([&] { return world->script(slot).is_between_rounds(); }, "no progress");
    world->script(slot).damage(true);
    world->run_until(
        [&] {
          return world->all_islands(
              [](const Site& site) { return site.observer.halted.cause == Cause::diverged; });
        },
        "islands that differ do not both stop");
  } else {
    damage_is_repaired(*world, slot, resealed);
    require(has_logged(sound, EventKind::state_repaired, name_of(slot)),
            "the log does not name it");
  }
  require(sound.adoptions == adoptions, "a sound state was overwritten");
}

void a_huge_update_is_clipped(uint64_t seed, bool verbose) {
  const Conditions conditions = any_training(seed);
  const auto world = running(seed, conditions, verbose);
  const size_t slot = world->dice().below(conditions.islands);
  world->run_for(world->dice().up_to(300ms));
  world->script(slot).blow_up();
  world->converge(10);
  const size_t other = (slot + 1) % conditions.islands;
  require(std::ranges::all_of(world->script(other).state().anchor,
                              [](float value) { return std::abs(value) < 1000; }),
          "a huge update reached the model");
  require(has_logged(world->observer(other), EventKind::clipped, name_of(slot) + " sent"),
          "the log does not name it");
}

// The observers object to any clipping.
void rates_change_without_clipping(uint64_t seed, bool verbose) {
  Conditions conditions = any_diloco(seed);
  conditions.islands = conditions.min_islands = 2 + (seed % 2);
  conditions.revisions = true;
  conditions.verbose = verbose;
  World world(seed, conditions);
  world.environment.last_request = world.now();
  world.launch_all();
  const auto set_rate = [&](size_t slot, float rate) {
    world.script(slot).rate = [rate](size_t /*parameter*/) { return rate; };
  };
  const auto set_rates = [&](float rate) {
    for (size_t slot = 0; slot < conditions.islands; ++slot) set_rate(slot, rate);
    world.converge(2ULL * conditions.policy.fragments);
  };
  for (const float rate : {1e-6F, 1e-5F, 1e-4F, 5e-4F}) set_rates(rate);  // A warm-up.
  set_rate(0, 1e-6F);  // One island begins its own again.
  world.converge();
  set_rates(1e-6F);
  set_rate(1, 5e-4F);  // One restarts its schedule before the others.
  world.converge();
  set_rates(5e-4F);
  // One thaws a layer whose updates are far larger, which the others have yet to train.
  for (size_t slot = 0; slot < conditions.islands; ++slot) {
    world.script(slot).rate = [thawed = slot == 0 ? 0.1F : 0](size_t parameter) {
      return parameter < kFirstParameters ? 5e-4F : thawed;
    };
  }
  world.environment.last_request = Time::max();
  world.run_until(
      [&] { return world.script(0).state().anchor.size() > values_in(kFirstParameters); },
      "no layer thaws", 2min);
  world.environment.last_request = world.now();
  world.converge(10);
}

}  // namespace

std::vector<Scenario> state_scenarios() {
  return {
      {"a_checkpoint_comes_after_fresh_islands", a_checkpoint_comes_after_fresh_islands},
      {"the_only_holder_dies_while_newcomers_fetch", the_only_holder_dies_while_newcomers_fetch},
      {"loaded_weights_beat_fresh_ones", loaded_weights_beat_fresh_ones},
      {"a_lone_island_outruns_the_others", a_lone_island_outruns_the_others},
      {"a_checkpoint_is_damaged", a_checkpoint_is_damaged},
      {"memory_is_damaged", memory_is_damaged},
      {"a_huge_update_is_clipped", a_huge_update_is_clipped},
      {"rates_change_without_clipping", rates_change_without_clipping}};
}

}  // namespace zeroband::simulation
