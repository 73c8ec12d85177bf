// Splits, deaths and pauses at particular moments, in runs with a round every three steps.
#include "scenarios.h"

namespace zeroband::simulation {
namespace {

constexpr uint64_t kTotalSteps = 45;

// One process dies in the last rounds. It comes back after the end, and is given the final model.
void the_run_ends_with_one_model(uint64_t seed, bool verbose) {
  const auto world = running(seed,
                             {.islands = 4,
                              .min_islands = 4,
                              .standalone = seed % 3 == 0,
                              .revisions = seed % 2 == 0,
                              .total_steps = kTotalSteps},
                             verbose);
  Dice& dice = world->dice();
  const size_t slot = dice.below(world->sites.size());
  const std::optional<Checkpoint> early = world->script(0).checkpoint();
  world->run_until([&] { return world->observer(0).state.step + 6 >= kTotalSteps; }, "no progress");
  world->run_for(dice.up_to(700ms));
  world->crash(slot, dice.one_in(2));
  finish_with_one_model(*world);
  world->launch(slot, dice.one_in(2) ? early : std::nullopt);
  finish_with_one_model(*world);
  require(world->environment.missed_ends == 0,
          "an island halted though others have the final model");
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
  const size_t slot = world->dice().below(3);
  const std::array others{(slot + 1) % 3, (slot + 2) % 3};
  world->run_until([&] { return !world->observer(slot).busy(); }, "no progress");
  world->script(slot).training_until = world->now() + 1h;
  for (const size_t other : others) {
    world->run_until([&] { return world->script(other).finished(); }, "the others do not finish");
  }
  world->run_for(kHeartbeat);
  const bool one_stays = seed % 2 == 0;
  world->leave(others[0]);
  if (!one_stays) world->leave(others[1]);
  world->run_for(world->dice().up_to(3s));
  world->script(slot).training_until = world->now();
  const uint64_t& missed_ends = world->environment.missed_ends;
  if (one_stays) {
    finish_with_one_model(*world);
    require(missed_ends == 0, "an island halted though another has the final model");
    return;
  }
  const uint64_t round = world->observer(slot).state.round;
  world->run_until(
      [&] {
        require(world->observer(slot).state.round <= round, "it trains on after the end");
        return missed_ends == 1;
      },
      "it does not halt");
}

// The others train on, or end the run, while it stands at some point of a revision.
void an_island_is_cut_off_in_a_revision(uint64_t seed, bool verbose) {
  const auto world = running(
      seed,
      {.min_islands = 3, .revisions = true, .total_steps = seed % 2 == 0 ? 0 : 10 * kTotalSteps},
      verbose);
  const size_t lone = world->dice().below(3);
  const Script& other = world->script((lone + 1) % 3);
  world->run_until([&] { return world->observer(lone).state.revising; },
                   "nobody asks for a revision");
  world->environment.last_request = world->now();
  world->run_for(world->dice().up_to(300ms));
  world->split({lone});
  world->run_until([&] { return !world->observer(lone).busy(); }, "it does not go on alone");
  world->script(lone).training_until = world->now() + 1h;
  world->run_for(5s);
  if (seed % 2 != 0) world->run_until([&] { return other.finished(); }, "no end", 2min);
  world->heal();
  world->run_for(8s);
  world->script(lone).training_until = world->now();
  seed % 2 == 0 ? world->converge() : finish_with_one_model(*world);
}

// If any survivor has committed a round, all do, and none needs the state sent.
void coordinator_dies_between_two_commits(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 4, .min_islands = 4}, verbose);
  std::optional<size_t> host;
  Id ballot = 0;
  world->network.tap = [&](size_t from, const Message& message) {
    if (host) return from != *host;
    if (const auto* outcome = std::get_if<Outcome>(&message)) {
      host = from;
      ballot = outcome->ballot;
    }
    return true;
  };
  std::map<Id, uint64_t> adoptions;
  for (const auto& site : world->sites) adoptions[site->id] = site->observer.adoptions;
  world->run_until([&] { return host.has_value(); }, "no round commits");
  world->crash(host.value());
  std::set<Id> committed;
  world->run_until(
      [&] {
        for (const auto& site : world->sites) {
          if (site && site->observer.last_ballot == ballot) committed.insert(site->id);
        }
        return committed.size() == 3;
      },
      "a round committed on some survivors only");
  world->converge();
  require(world->all_islands(
              [&](const Site& site) { return site.observer.adoptions == adoptions[site.id]; }),
          "a survivor lost its work");
}

// With equal work and size, the side with the first name wins, and only the other adopts.
void a_split_ties(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 4, .min_islands = 4}, verbose);
  const auto release = [&] {
    for (const auto& site : world->sites) site->script->training_until = world->now();
  };
  const uint64_t round = world->observer(0).state.round + 2;
  hold_at(*world, round);
  world->split({0, 1 + (seed % 3)});
  release();
  hold_at(*world, round + 2);
  std::vector<uint64_t> before;
  for (const auto& site : world->sites) {
    require(site->observer.state.work == world->observer(0).state.work, "the split does not tie");
    before.push_back(site->observer.adoptions);
  }
  world->heal();
  world->run_for(8s);
  release();
  world->converge();
  for (size_t slot = 0; slot < 4; ++slot) {
    const bool wins = slot == 0 || slot == 1 + (seed % 3);
    require(world->observer(slot).adoptions == before[slot] + (wins ? 0 : 1), "the wrong side won");
  }
}

// The losing side keeps its own state until it has all of the other.
void donors_die_halfway_through_a_heal(uint64_t seed, bool verbose) {
  Conditions conditions{.islands = 5, .min_islands = 5, .download_time = 2s};
  conditions.policy.fragments = 2;  // So there are two chunks, however the islands are sharded.
  conditions.policy.period_steps = 6;
  const auto world = running(seed, conditions, verbose);
  world->split({3, 4});
  world->run_for(10s);
  world->heal();
  const Observer& loser = world->observer(3);
  world->run_until([&] { return loser.fetching() || world->observer(4).fetching(); },
                   "the split does not heal");
  world->run_for(500ms);
  const StateVersion own = loser.state;
  const uint64_t adoptions = loser.adoptions;
  const bool all_die = seed % 2 == 0;
  for (size_t slot = 0; slot < (all_die ? 3U : 2U); ++slot) world->crash(slot, seed % 4 < 2);
  world->converge();
  require(loser.state.work > own.work, "work was lost");
  require(loser.adoptions == adoptions + (all_die ? 0 : 1), "the state came from the wrong place");
}

void a_paused_island_does_not_commit_alone(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 3, .min_islands = 3}, verbose);
  const Observer& paused = world->observer(seed % 3);
  world->run_for(Time(seed % 500));
  world->sites[seed % 3]->freeze(4s);
  world->run_for(4s);
  const uint64_t adoptions = paused.adoptions;
  world->run_until(
      [&] {
        require(world->environment.reference.contributors_to(paused.last_ballot) > 1,
                "it committed alone");
        return paused.full_commits > 0 && paused.adoptions > adoptions &&
               paused.state.id == world->observer((seed + 1) % 3).state.id;
      },
      "it does not rejoin");
}

// The wait for unknown islands that follows a pause ends once the run has been found again.
void the_others_die_just_after_an_island_returns(uint64_t seed, bool verbose) {
  const auto world =
      running(seed, {.islands = 3, .min_islands = 3, .download_time = 50ms}, verbose);
  const Observer& paused = world->observer(2);
  world->sites[2]->freeze(4s);
  world->run_for(4s);
  const uint64_t adoptions = paused.adoptions;
  world->run_until([&] { return paused.adoptions > adoptions; }, "it does not rejoin");
  world->crash(0);
  world->crash(1);
  const uint64_t round = paused.state.round;
  world->run_for(kHeartbeat / 2);
  require(paused.state.round > round, "it waits for islands that are known to be dead");
}

void two_islands_cannot_reach_each_other(uint64_t seed, bool verbose) {
  const auto world =
      running(seed, {.islands = 4, .min_islands = 4, .relays = seed % 2 == 0}, verbose);
  world->block(2, 3);
  world->block(3, 2);
  world->converge(10);
}

// If it cannot relay for them, only one may go on.
void the_only_linking_island_is_the_coordinator(uint64_t seed, bool verbose) {
  const auto world = running(seed, {.islands = 2, .standalone = true, .relays = false}, verbose);
  world->block(0, 1);
  const uint64_t round = world->observer(0).state.round;
  const auto rounds = [&](size_t slot) { return world->observer(slot).state.round - round; };
  world->run_until([&] { return std::max(rounds(0), rounds(1)) > 10; }, "the run stalls");
  require(std::min(rounds(0), rounds(1)) <= 1, "an island that was left out went on committing");
  world->heal();
  world->converge();
}

}  // namespace

std::vector<Scenario> membership_scenarios() {
  return {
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
