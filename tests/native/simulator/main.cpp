// simulate                             lists the scenarios
// simulate SCENARIO FIRST_SEED COUNT   runs seeds; one seed alone prints its whole story
// simulate scale ISLANDS               gives the cost of a round among that many islands
#include <ctime>
#include <iostream>

#include "scenarios.h"

namespace zeroband::simulation {
namespace {

constexpr int kShownFailures = 10;

// The CPU is that of the membership code alone, summed over all islands.
void scale(size_t islands) {
  constexpr uint64_t kRounds = 10;
  World world(1, {.islands = islands,
                  .min_islands = static_cast<uint32_t>(islands),
                  .most_ranks = 1,
                  .frames_per_break = 0});
  world.launch_all();
  world.converge(1);
  const uint64_t messages = world.network.messages;
  const auto& inside = world.environment.membership_time.emplace();
  const std::clock_t began = std::clock();
  const auto wall_began = std::chrono::steady_clock::now();
  world.converge(kRounds);
  // A CPU clock is too slow to read around each call, so they get their share of the whole.
  const double share = inside / (std::chrono::steady_clock::now() - wall_began);
  const double seconds = share * static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC;
  std::cout << islands << " islands: " << (world.network.messages - messages) / kRounds
            << " messages and " << 1e3 * seconds / kRounds << " ms of CPU a round\n";
  world.crash(0);
  world.converge(1);
}

int run(const Scenario& scenario, uint64_t first, uint64_t count) {
  int failures = 0;
  for (uint64_t seed = first; seed < first + count && failures < kShownFailures; ++seed) {
    try {
      scenario.run(seed, count == 1);
    } catch (const std::exception& error) {
      ++failures;
      std::cout << "FAILED: " << error.what() << "; replay: simulate " << scenario.name << ' '
                << seed << " 1\n";
    }
  }
  if (failures == 0) std::cout << count << " seeds of " << scenario.name << " passed\n";
  return failures;
}

int dispatch(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[0] == "scale") {
    scale(std::stoul(words[1]));
    return 0;
  }
  for (const auto list : {random_scenarios, membership_scenarios, training_scenarios,
                          state_scenarios, join_scenarios, route_scenarios, tuning_scenarios}) {
    for (const Scenario& scenario : list()) {
      if (words.empty()) std::cout << scenario.name << '\n';
      if (words.size() == 3 && words[0] == scenario.name) {
        return run(scenario, std::stoull(words[1]), std::stoull(words[2]));
      }
    }
  }
  return words.empty() ? 0 : 1;
}

}  // namespace
}  // namespace zeroband::simulation

int main(int count, char** words) try {
  return zeroband::simulation::dispatch({words + 1, words + count});
} catch (const std::exception& error) {
  std::cout << "FAILED: " << error.what() << '\n';
  return 1;
}
