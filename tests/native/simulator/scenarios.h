// Stories about particular promises. Each throws Violation if one is broken.
#pragma once

#include "world.h"

namespace zeroband::simulation {

struct Scenario {
  const char* name;
  void (*run)(uint64_t seed, bool verbose);
};

std::vector<Scenario> random_scenarios();
std::vector<Scenario> membership_scenarios();
std::vector<Scenario> training_scenarios();
std::vector<Scenario> tuning_scenarios();
std::vector<Scenario> state_scenarios();
std::vector<Scenario> join_scenarios();
std::vector<Scenario> route_scenarios();

// Draws a DiLoCo policy: codecs, fragments, overlap, and a period of steps or of time.
Policy random_policy(Dice& dice);
Policy tuned_policy(Dice& dice);
// Draws the mode too, for a run with no end.
void choose_training(Conditions& conditions, Dice& dice);
// Two or three islands, in any mode; and three with DiLoCo. All of them are needed for a start.
Conditions any_training(uint64_t seed);
Conditions any_diloco(uint64_t seed);

// A run in which all islands have committed some rounds together, with codecs drawn for it.
std::unique_ptr<World> running(uint64_t seed, Conditions conditions, bool verbose);
// Every island stops training once it has committed that round.
void hold_at(World& world, uint64_t round);
void finish_with_one_model(World& world);
// The island has logged an event of this kind, with these words in it.
bool has_logged(const Observer& observer, EventKind kind, std::string_view words = "");
// One bit of one island's outer state changes, and a round finds that. There must be others.
void damage_is_repaired(World& world, size_t slot, bool resealed);

}  // namespace zeroband::simulation
