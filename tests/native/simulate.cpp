// simulate SCENARIO FIRST_SEED COUNT   runs seeds; one seed alone prints its whole story
// simulate scale ISLANDS               gives the cost of a round among that many islands
#include <ctime>
#include <iostream>

#include "world.h"

namespace zeroband::simulation {
namespace {

constexpr int kShownFailures = 10;

void scale(size_t islands) {
  constexpr uint64_t kRounds = 10;
  World world(1, {.islands = islands, .min_islands = static_cast<uint32_t>(islands)});
  for (size_t slot = 0; slot < islands; ++slot) world.launch(slot);
  world.converge(1);
  const uint64_t messages = world.messages;
  const std::clock_t began = std::clock();
  world.converge(kRounds);
  std::cout << islands << " islands: " << (world.messages - messages) / kRounds << " messages and "
            << 1e3 * static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC / kRounds
            << " ms of CPU a round\n";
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
  for (const Scenario& scenario : scenarios()) {
    if (words.empty()) std::cout << scenario.name << '\n';
    if (words.size() == 3 && words[0] == scenario.name) {
      return run(scenario, std::stoull(words[1]), std::stoull(words[2]));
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
