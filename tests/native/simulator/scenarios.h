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

// Draws a DiLoCo policy: codecs, fragments, overlap, and a period of steps or of time.
Policy random_policy(Dice& dice);
// Draws the mode too, for a run with no end.
void choose_training(Conditions& conditions, Dice& dice);

// A run in which all islands have committed some rounds together, with codecs drawn for it.
std::unique_ptr<World> running(uint64_t seed, Conditions conditions, bool verbose);
void finish_with_one_model(World& world);

}  // namespace zeroband::simulation
