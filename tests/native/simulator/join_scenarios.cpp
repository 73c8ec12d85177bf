// Joins always end, and no island holds the others up for long, or twice.
#include "scenarios.h"
#include "violation.h"

namespace zeroband::simulation {
namespace {

constexpr Time kShortTimeout = 4s;

// At which the whole model takes this long, in float32.
double speed_for(Time transfer) {
  return static_cast<double>(values_in(kFirstParameters) * sizeof(float)) /
         std::chrono::duration<double>(transfer).count();
}

// Three fragments and float32, so that there are several chunks, and their sizes are known.
Conditions slow_links_matter(uint64_t seed, bool gradients, bool verbose) {
  Conditions conditions{.standalone = seed % 5 == 0,
                        .gradients = gradients,
                        .download_time = 0ms,
                        .frames_per_break = 0,
                        .round_timeout = kShortTimeout,
                        .verbose = verbose};
  conditions.policy.fragments = gradients ? 1 : 3;
  conditions.policy.period_steps = gradients ? 1 : 6;
  conditions.policy.overlap = (seed / 7) % 2;
  return conditions;
}

void start_without(World& world, size_t absent) {
  world.restarts = false;
  for (size_t slot = 0; slot < world.sites.size(); ++slot) {
    if (slot != absent) world.launch(slot);
  }
  world.converge();
}

void require_few_stalls(const Observer& observer, int most) {
  require(std::ranges::max(observer.waits) < kShortTimeout + (4 * kHeartbeat),
          "the run stood still for too long");
  require(std::ranges::count_if(observer.waits, [](Time wait) { return wait >= kShortTimeout; }) <=
              most,
          "the run stood still too often");
}

// The newcomer comes at any point of the period, with or without the state.
void the_period_is_longer_than_the_timeout(uint64_t seed, bool verbose) {
  Conditions conditions{.step_time = 125ms, .round_timeout = 2s, .verbose = verbose};
  conditions.policy.period_steps = seed % 2 == 0 ? 48 : 0;
  conditions.policy.period_seconds = seed % 2 == 0 ? 0 : 6;
  World world(seed, conditions);
  world.restarts = false;
  for (const size_t slot : {0, 1}) world.launch(slot);
  world.converge(1);
  world.run_for(100ms);
  const std::optional<Checkpoint> saved = world.script(0).checkpoint();
  world.run_for(world.dice().up_to(6s));
  world.launch(2, seed % 3 == 0 ? saved : std::nullopt);
  world.run_until([&] { return world.observer(2).contributions > 1; }, "it does not get in");
  if (conditions.policy.period_steps == 0) return;  // Then an island that is early waits its turn.
  require(std::ranges::count_if(world.observer(0).waits,
                                [&](Time wait) { return wait >= conditions.round_timeout; }) == 0,
          "the others lost a timeout");
}

// Updates reach it more slowly than the others make them. If one takes longer than the timeout, it
// fails.
void a_joiner_has_a_slow_link(uint64_t seed, bool verbose) {
  const bool gradients = seed % 2 == 0;
  const bool hopeless = seed % 3 == 0;
  Conditions conditions = slow_links_matter(seed, gradients, verbose);
  if (hopeless)
    conditions.most_ranks = 1;  // Each connection has the speed, so more would be faster.
  World world(seed, conditions);
  start_without(world, 2);
  const Time usable = gradients ? 200ms + world.dice().up_to(800ms) : 1s + world.dice().up_to(1s);
  world.throttle(2, speed_for(hopeless ? 20s + world.dice().up_to(20s) : usable));
  world.launch(2);
  const Observer& joiner = world.observer(2);
  world.run_until([&] { return joiner.halted || joiner.contributions > 1; }, "no end");
  require(static_cast<bool>(joiner.halted) == hopeless, "a link that is fast enough was refused");
  if (hopeless && gradients) {
    require(joiner.halted.cause == Cause::too_slow, "it is not told why");
    world.crash(2);
    world.launch(2);
    world.run_until([&] { return world.observer(2).halted.cause == Cause::too_slow; },
                    "it is let in again", 2s);
  }
  require_few_stalls(world.observer(0), hopeless ? 1 : 0);
}

// One chunk of the state takes as long as eight rounds' updates.
void a_download_stalls_a_round_for_about_its_transfer(uint64_t seed, bool verbose) {
  Conditions conditions = slow_links_matter(seed, false, verbose);
  conditions.most_ranks = conditions.policy.fragments = 1;
  conditions.policy.codec_up = conditions.policy.codec_down = CodecId::int8;
  conditions.round_timeout = 10min;
  conditions.deadline = 1min;  // The download alone takes half of that.
  World world(seed, conditions);
  start_without(world, 2);
  world.throttle(2, speed_for(4s));
  world.launch(2);
  const Observer& joiner = world.observer(2);
  std::vector<Time>& waits = world.observer(0).waits;
  world.run_until([&] { return joiner.adoptions > 0; }, "it does not get in");
  const Time stall = std::ranges::max(std::exchange(waits, {}));
  world.run_until([&] { return joiner.contributions > 1; }, "no progress");
  require(stall <= 1.5 * std::ranges::max(waits), "the run waited far longer than a round takes");
}

void a_late_island_rejoins_over_a_slow_link(uint64_t seed, bool verbose) {
  Conditions conditions = slow_links_matter(seed, false, verbose);
  conditions.islands = 2;
  conditions.longest_step = 30ms;
  World world(seed, conditions);
  start_without(world, world.sites.size());
  const size_t slot = seed % 2;
  world.throttle(slot, speed_for(2s));
  world.converge();
  world.script(slot).training_until = world.now() + kShortTimeout + 2s;
  world.run_for(kShortTimeout + 2s);
  world.converge();
  require(world.observer(slot).adoptions > 0, "it was not late");
}

// All of one island's paths become slow, or one path does.
void a_link_degrades(uint64_t seed, bool verbose) {
  World world(seed, slow_links_matter(seed, seed % 4 == 0, verbose));
  start_without(world, world.sites.size());
  const size_t slot = world.dice().below(3);
  const size_t next = (slot + 1) % 3;
  const Observer& other = world.observer((slot + 2) % 3);
  const bool one_path = seed % 3 == 0;
  one_path ? world.throttle(slot, next, speed_for(5min)) : world.throttle(slot, speed_for(5min));
  const uint64_t round = other.state.round;
  world.run_until([&] { return other.state.round > round + 20; }, "the run stands still", 12s);
  for (const auto& [kind, text] : other.events) {
    if (kind != EventKind::slow_link) continue;
    const bool names_a_site = text.starts_with("the link of");
    require(text.find(name_of(slot)) != std::string::npos && text.find(',') == std::string::npos &&
                !(one_path && names_a_site),
            "the log blames a sound link");
  }
  if (!one_path) {
    require(has_logged(other, EventKind::slow_link, name_of(slot)), "the log does not name it");
    world.run_until([&] { return static_cast<bool>(world.observer(slot).halted); },
                    "it does not fail");
  }
  require_few_stalls(other, 1);
}

void an_offer_takes_longer_than_the_heartbeat_timeout(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.standalone = seed % 2 == 0;
  conditions.verbose = verbose;
  World world(seed, conditions);
  world.environment.hello_times[1] = 3 * kHeartbeat;
  world.launch_all();
  world.converge();
  require(!has_logged(world.observer(0), EventKind::lost), "it was taken for dead");
}

uint64_t state_bytes_of(const Site& site) {
  uint64_t bytes = 0;
  for (const auto& rank : site.ranks) bytes += rank->transport.state_bytes();
  return bytes;
}

// However many replicas fetch it, and though islands of other shardings go and come meanwhile.
void the_state_crosses_once(uint64_t seed, bool verbose) {
  const bool gradients = seed % 2 == 0;
  Conditions conditions = slow_links_matter(seed, gradients, verbose);
  conditions.islands = 4;
  conditions.round_timeout = 10min;
  if (!gradients) conditions.policy.overlap = 0;  // Or the donors would stop with a round to apply.
  World world(seed, conditions);
  start_without(world, 3);
  if (!gradients) hold_at(world, world.observer(0).state.round + 2);
  world.throttle(3, speed_for(4s));
  world.launch(3);
  const Site& joiner = *world.sites[3];
  world.run_until([&] { return state_bytes_of(joiner) > 0; }, "nothing is fetched");
  const size_t changed = world.dice().below(3);
  world.crash(changed);
  world.run_for(kHeartbeat / 2);
  if (seed % 4 == 1) world.launch(changed);
  world.run_until([&] { return joiner.observer.adoptions > 0; }, "the download does not end");
  // In ddp, ranks that share only some of their parameters have snapshots of their own.
  if (gradients && joiner.sharding.kind == Sharding::Kind::mixed) return;
  require(state_bytes_of(joiner) <= 2 * sizeof(float) * values_in(kFirstParameters),
          "some of the state crossed twice");
}

// The watchdog sees that the wait ends. The handler's checkpoint then resumes.
void sigterm_ends_a_wait(uint64_t seed, bool verbose) {
  Conditions conditions = any_training(seed);
  conditions.calls = seed % 4 == 0;
  const auto world = running(seed, conditions, verbose);
  const size_t slot = seed % 2;
  world->script(1 - slot).training_until = world->now() + 4s;
  world->run_for(1s);
  const Id island = world->sites[slot]->id;
  world->sites[slot]->terminate();
  world->run_until([&] { return world->sites[slot]->id != island; }, "it does not exit");
  world->converge();
  const Observer& other = world->observer(1 - slot);
  require(has_logged(other, EventKind::left, name_of(slot)) && !has_logged(other, EventKind::lost),
          "the others log a crash");
}

}  // namespace

std::vector<Scenario> join_scenarios() {
  return {{"the_period_is_longer_than_the_timeout", the_period_is_longer_than_the_timeout},
          {"a_joiner_has_a_slow_link", a_joiner_has_a_slow_link},
          {"a_download_stalls_a_round_for_about_its_transfer",
           a_download_stalls_a_round_for_about_its_transfer},
          {"a_late_island_rejoins_over_a_slow_link", a_late_island_rejoins_over_a_slow_link},
          {"a_link_degrades", a_link_degrades},
          {"an_offer_takes_longer_than_the_heartbeat_timeout",
           an_offer_takes_longer_than_the_heartbeat_timeout},
          {"the_state_crosses_once", the_state_crosses_once},
          {"sigterm_ends_a_wait", sigterm_ends_a_wait}};
}

}  // namespace zeroband::simulation
