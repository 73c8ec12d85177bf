#include "world.h"

namespace zeroband::simulation {
namespace {

std::unique_ptr<World> running(uint64_t seed, Conditions conditions, bool verbose) {
  conditions.verbose = verbose;
  auto world = std::make_unique<World>(seed, conditions);
  for (size_t slot = 0; slot < world->sites.size(); ++slot) world->launch(slot);
  world->converge();
  return world;
}

void strike(World& world, std::vector<std::optional<Checkpoint>>& checkpoints) {
  const size_t slot = world.random(world.sites.size());
  const bool island = slot < world.conditions.islands;
  if (!world.sites[slot])
    return world.launch(slot, world.random(2) == 0 ? checkpoints[slot] : std::nullopt);
  Site& site = *world.sites[slot];
  if (site.joined) checkpoints[slot] = site.checkpoint();
  switch (world.random(10)) {
    case 0:
    case 1:
      return world.crash(slot, world.random(2) == 0);
    case 2:
      if (!site.frozen()) world.leave(slot);
      return;
    case 3:
      world.say(slot, "frozen");
      site.frozen_until = world.now + Time(world.random(3 * kHeartbeat.count()));
      return;
    case 4:
      world.say(slot, "cut off one way");
      return world.block(slot, world.random(world.sites.size()));
    case 5:
      return world.split({slot, world.random(world.sites.size())});
    case 6:
      if (island) site.training_until = world.now + Time(world.random(5000));
      return;
    default:
      world.say(slot, "network healed");
      return world.heal();
  }
}

Conditions random_conditions(uint64_t seed, bool verbose) {
  std::mt19937_64 dice(~seed);
  Conditions conditions{.islands = 2 + (dice() % 4), .verbose = verbose};
  conditions.min_islands = 1 + (dice() % conditions.islands);
  conditions.standalone = dice() % 4 == 0;
  conditions.rounds = dice() % 6 != 0;
  conditions.calls = dice() % 4 == 0;
  conditions.pause_for_joins = dice() % 6 == 0;
  conditions.longest_delay = Time(dice() % 150);
  conditions.round_timeout = dice() % 4 == 0 ? Time(3s) : Time(10min);
  conditions.download_ticks = static_cast<int>(1 + (dice() % 20));
  if (conditions.islands > 2 && dice() % 4 == 0) conditions.dial_out_only = {1};
  return conditions;
}

void survive_faults(uint64_t seed, const Conditions& conditions) {
  World world(seed, conditions);
  std::vector<std::optional<Checkpoint>> checkpoints(world.sites.size());
  for (size_t slot = 0; slot < world.sites.size(); ++slot) world.launch(slot);
  for (int fault = 0; fault < 14; ++fault) {
    world.run_for(Time(world.random(900)));
    strike(world, checkpoints);
  }
  world.say(0, "all faults are over");
  // A later revision can free an island that is stuck, but real runs seldom have one.
  if (seed % 4 != 0) world.last_request = world.now;
  world.heal();
  for (size_t slot = 0; slot < world.sites.size(); ++slot) {
    if (!world.sites[slot]) world.launch(slot, checkpoints[slot]);
  }
  world.converge();
}

void random_faults(uint64_t seed, bool verbose) {
  survive_faults(seed, random_conditions(seed, verbose));
}

void random_faults_and_revisions(uint64_t seed, bool verbose) {
  Conditions conditions = random_conditions(seed, verbose);
  conditions.rounds = conditions.revisions = true;
  conditions.yielding_calls = seed % 3 == 0;
  survive_faults(seed, conditions);
}

constexpr uint64_t kTotalSteps = 45;

bool all_finished(const World& world) {
  return std::ranges::all_of(std::span(world.sites).first(world.conditions.islands),
                             [](const auto& site) { return !site || site->finished; });
}

void finish_with_one_model(World& world) {
  world.run_until([&] { return all_finished(world); }, "an island does not finish");
  std::set<Id> finals;
  for (const auto& site : std::span(world.sites).first(world.conditions.islands)) {
    if (!site) continue;
    require(site->state.step == world.conditions.total_steps, "the run ended at another step");
    finals.insert(site->value);
  }
  require(finals.size() == 1, "islands have different final models");
}

// One process dies in the last rounds. It comes back after the end, and is given the final model.
void the_run_ends_with_one_model(uint64_t seed, bool verbose) {
  const auto world = running(seed,
                             {.islands = 4,
                              .min_islands = 4,
                              .standalone = seed % 3 == 0,
                              .revisions = seed % 2 == 0,
                              .total_steps = kTotalSteps},
                             verbose);
  const size_t slot = world->random(world->sites.size());
  const Checkpoint early = world->sites[0]->checkpoint();
  world->run_until([&] { return world->sites[0]->state.step + 6 >= kTotalSteps; }, "no progress");
  world->run_for(Time(world->random(1000)));
  world->crash(slot, world->random(2) == 0);
  finish_with_one_model(*world);
  world->launch(slot, world->random(2) == 0 ? std::optional(early) : std::nullopt);
  finish_with_one_model(*world);
  require(world->missed_ends == 0, "an island halted though others have the final model");
}

// It takes the final model from an island that has stayed. If none has, it must not make another.
void an_island_is_late_for_the_end(uint64_t seed, bool verbose) {
  const auto world = running(seed,
                             {.min_islands = 3,
                              .standalone = seed % 3 == 0,
                              .revisions = seed % 5 < 2,
                              .total_steps = kTotalSteps,
                              .round_timeout = 3s},
                             verbose);
  const size_t slot = world->random(3);
  Site& late = *world->sites[slot];
  const std::array others{(slot + 1) % 3, (slot + 2) % 3};
  world->run_until([&] { return !late.operation; }, "no progress");
  late.training_until = world->now + 1h;
  for (const size_t other : others) {
    world->run_until([&] { return world->sites[other]->finished; }, "the others do not finish");
  }
  world->run_for(kHeartbeat);
  const bool one_stays = seed % 2 == 0;
  world->leave(others[0]);
  if (!one_stays) world->leave(others[1]);
  world->run_for(Time(world->random(3000)));
  late.training_until = world->now;
  if (one_stays) {
    finish_with_one_model(*world);
    require(world->missed_ends == 0, "an island halted though another has the final model");
    return;
  }
  const uint64_t round = late.state.round;
  world->run_until(
      [&] {
        require(world->sites[slot]->state.round <= round, "it trains on after the end");
        return world->missed_ends == 1;
      },
      "it does not halt");
}

// The others train on, or end the run, while it stands at some point of a revision.
void an_island_is_cut_off_in_a_revision(uint64_t seed, bool verbose) {
  const auto world = running(
      seed,
      {.min_islands = 3, .revisions = true, .total_steps = seed % 2 == 0 ? 0 : 10 * kTotalSteps},
      verbose);
  const size_t slot = world->random(3);
  Site& lone = *world->sites[slot];
  const Site& other = *world->sites[(slot + 1) % 3];
  world->run_until([&] { return lone.state.revising; }, "nobody asks for a revision");
  world->last_request = world->now;
  world->run_for(Time(world->random(300)));
  world->split({slot});
  world->run_until([&] { return !lone.operation; }, "it does not go on alone");
  lone.training_until = world->now + 1h;
  world->run_for(5s);
  if (seed % 2 != 0) world->run_until([&] { return other.finished; }, "no end", 2min);
  world->heal();
  world->run_for(8s);
  lone.training_until = world->now;
  seed % 2 == 0 ? world->converge() : finish_with_one_model(*world);
}

// If any survivor has committed a round, all do, and none needs the state sent.
void coordinator_dies_between_two_commits(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 4, .min_islands = 4}, verbose);
  std::optional<size_t> host;
  Id ballot = 0;
  world->tap = [&](size_t from, const Message& message) {
    if (host) return from != *host;
    if (const auto* outcome = std::get_if<Outcome>(&message)) {
      host = from;
      ballot = outcome->ballot;
    }
    return true;
  };
  std::map<Id, uint64_t> adoptions;
  for (const auto& site : world->sites) adoptions[site->id] = site->adoptions;
  world->run_until([&] { return host.has_value(); }, "no round commits");
  world->crash(host.value());
  std::set<Id> committed;
  world->run_until(
      [&] {
        for (const auto& site : world->sites) {
          if (site && site->last_ballot == ballot) committed.insert(site->id);
        }
        return committed.size() == 3;
      },
      "a round committed on some survivors only");
  world->converge();
  for (const auto& site : world->sites) {
    require(!site || site->adoptions == adoptions[site->id], "a survivor lost its work");
  }
}

// With equal work and size, the side with the first name wins, and only the other adopts.
void a_split_ties(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 4, .min_islands = 4}, verbose);
  const auto hold_at = [&](uint64_t round) {
    world->run_until(
        [&] {
          size_t held = 0;
          for (const auto& site : world->sites) {
            if (site->state.round < round || site->operation) continue;
            site->training_until = world->now + 1h;
            ++held;
          }
          return held == 4;
        },
        "a side of the split does not go on");
    world->run_for(2 * kHeartbeat);
  };
  const auto release = [&] {
    for (const auto& site : world->sites) site->training_until = world->now;
  };
  const uint64_t round = world->sites[0]->state.round + 2;
  hold_at(round);
  world->split({0, 1 + (seed % 3)});
  release();
  hold_at(round + 2);
  std::vector<uint64_t> before;
  for (const auto& site : world->sites) {
    require(site->state.work == world->sites[0]->state.work, "the split does not tie");
    before.push_back(site->adoptions);
  }
  world->heal();
  world->run_for(8s);
  release();
  world->converge();
  for (size_t slot = 0; slot < 4; ++slot) {
    const bool wins = slot == 0 || slot == 1 + (seed % 3);
    require(world->sites[slot]->adoptions == before[slot] + (wins ? 0 : 1), "the wrong side won");
  }
}

// The losing side keeps its own state until it has all of the other.
void donors_die_halfway_through_a_heal(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 5, .min_islands = 5, .download_ticks = 40}, verbose);
  world->split({3, 4});
  world->run_for(10s);
  world->heal();
  Site& loser = *world->sites[3];
  world->run_until([&] { return loser.fetch.has_value(); }, "the split does not heal");
  world->run_for(500ms);
  const Lineage own = loser.state;
  const uint64_t adoptions = loser.adoptions;
  const bool all_die = seed % 2 == 0;
  for (size_t slot = 0; slot < (all_die ? 3U : 2U); ++slot) world->crash(slot, seed % 4 < 2);
  world->converge();
  require(loser.state.work > own.work, "work was lost");
  require(loser.adoptions == adoptions + (all_die ? 0 : 1), "the state came from the wrong place");
}

void a_paused_island_does_not_commit_alone(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 3, .min_islands = 3}, verbose);
  Site& paused = *world->sites[seed % 3];
  world->run_for(Time(seed % 500));
  paused.frozen_until = world->now + 4s;
  world->run_for(4s);
  const uint64_t adoptions = paused.adoptions;
  world->run_until(
      [&] {
        require(world->commits[paused.last_ballot].size() > 1, "it committed alone");
        return paused.full_commits > 0 && paused.adoptions > adoptions &&
               paused.state.id == world->sites[(seed + 1) % 3]->state.id;
      },
      "it does not rejoin");
}

// The wait for unknown islands that follows a pause ends once the run has been found again.
void the_others_die_just_after_an_island_returns(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 3, .min_islands = 3, .download_ticks = 1}, verbose);
  Site& paused = *world->sites[2];
  paused.frozen_until = world->now + 4s;
  world->run_for(4s);
  const uint64_t adoptions = paused.adoptions;
  world->run_until([&] { return paused.adoptions > adoptions; }, "it does not rejoin");
  world->crash(0);
  world->crash(1);
  const uint64_t round = paused.state.round;
  paused.training_until = world->now;
  world->run_for(kHeartbeat / 2);
  require(paused.state.round > round, "it waits for islands that are known to be dead");
}

void two_islands_cannot_reach_each_other(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 4, .min_islands = 4}, verbose);
  world->block(2, 3);
  world->block(3, 2);
  world->converge(10);
}

void the_only_linking_island_is_the_coordinator(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 2, .standalone = true}, verbose);
  world->block(0, 1);
  const uint64_t round = world->sites[0]->state.round;
  const auto rounds = [&](size_t slot) { return world->sites[slot]->state.round - round; };
  world->run_until([&] { return std::max(rounds(0), rounds(1)) > 10; }, "the run stalls");
  require(std::min(rounds(0), rounds(1)) <= 1, "an island that was left out went on committing");
  world->heal();
  world->converge();
}

}  // namespace

std::vector<Scenario> scenarios() {
  return {
      {"random_faults", random_faults},
      {"random_faults_and_revisions", random_faults_and_revisions},
      {"the_run_ends_with_one_model", the_run_ends_with_one_model},
      {"an_island_is_late_for_the_end", an_island_is_late_for_the_end},
      {"an_island_is_cut_off_in_a_revision", an_island_is_cut_off_in_a_revision},
      {"coordinator_dies_between_two_commits", coordinator_dies_between_two_commits},
      {"a_split_ties", a_split_ties},
      {"donors_die_halfway_through_a_heal", donors_die_halfway_through_a_heal},
      {"a_paused_island_does_not_commit_alone", a_paused_island_does_not_commit_alone},
      {"the_others_die_just_after_an_island_returns", the_others_die_just_after_an_island_returns},
      {"two_islands_cannot_reach_each_other", two_islands_cannot_reach_each_other},
      {"the_only_linking_island_is_the_coordinator", the_only_linking_island_is_the_coordinator}};
}

}  // namespace zeroband::simulation
