#include "world.h"

namespace zeroband::simulation {

World::World(uint64_t seed, Conditions conditions)
    : environment(seed, std::move(conditions)),
      network(environment),
      sites(environment.conditions.islands + (environment.conditions.standalone ? 1 : 0)),
      launcher_(environment.clock.spawn()) {
  restart_halted();
}

// As torchrun would.
void World::restart_halted() {
  environment.clock.after(kTick, launcher_, [this] { restart_halted(); });
  for (size_t slot = 0; slot < sites.size(); ++slot) {
    if (!sites[slot] || !sites[slot]->observer.halted) continue;
    crash(slot);
    launch(slot);
  }
}

void World::launch(size_t slot, const std::optional<Checkpoint>& checkpoint) {
  environment.say(slot, checkpoint ? "launched from a checkpoint" : "launched");
  sites.at(slot) = std::make_unique<Site>(environment, network, slot, checkpoint);
  environment.living_islands += slot < conditions().islands ? 1 : 0;
}

void World::launch_all() {
  for (size_t slot = 0; slot < sites.size(); ++slot) launch(slot);
}

void World::crash(size_t slot, bool power_cut) {
  environment.say(slot, power_cut ? "power cut" : "ended");
  sites.at(slot)->kill(power_cut);
  sites[slot].reset();
  environment.living_islands -= slot < conditions().islands ? 1 : 0;
}

void World::leave(size_t slot) {
  sites.at(slot)->say_goodbye();
  crash(slot);
}

void World::split(const std::set<size_t>& side) {
  for (const size_t slot : side) {
    environment.say(slot, "split off");
    for (size_t other = 0; other < sites.size(); ++other) {
      if (side.contains(other)) continue;
      block(slot, other);
      block(other, slot);
    }
  }
}

void World::run_for(Time duration) {
  for (const Time end = now() + duration; now() < end;) environment.clock.advance(end);
}

void World::run_until(const std::function<bool()>& done, const char* otherwise, Time limit) {
  for (const Time end = now() + limit; !done(); environment.clock.advance(end)) {
    require(now() < end, otherwise);
  }
}

void World::converge(uint64_t wanted) {
  for (const auto& site : sites) {
    if (site) site->observer.full_commits = 0;
  }
  const auto converged = [&](const Site& site) { return site.observer.full_commits >= wanted; };
  run_until([&] { return all_islands(converged); },
            "the islands do not become one run that makes progress");
}

}  // namespace zeroband::simulation
