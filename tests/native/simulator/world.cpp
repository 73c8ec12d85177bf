#include "world.h"

namespace zeroband::simulation {

World::World(uint64_t seed, Conditions conditions)
    : environment(seed, std::move(conditions)),
      network(environment),
      sites(environment.conditions.islands + (environment.conditions.standalone ? 1 : 0)),
      launcher_(environment.clock.spawn()),
      watchdog_(environment),
      state_seen_(now()) {
  if (environment.conditions.other_run) start_other_run();
  tick();
}

void World::tick() {
  environment.clock.after(kTick, launcher_, [this] { tick(); });
  watchdog_.check(sites);
  restart_stopped();
  if (restarts) restart_those_without_state();
}

// As torchrun would, or a user who follows the error's advice.
void World::restart_stopped() {
  for (size_t slot = 0; slot < conditions().islands; ++slot) {
    if (!sites[slot]) continue;
    if (script(slot).exits() && !sites[slot]->frozen()) {
      const std::optional<Checkpoint> saved = script(slot).checkpoint();
      leave(slot);
      if (restarts) launch(slot, saved);
    } else if (restarts && observer(slot).halted) {
      if (observer(slot).halted.cause == Cause::too_slow) environment.name_suffixes[slot] += '+';
      crash(slot);
      launch(slot);
    }
  }
}

// A user with no checkpoint to give them restarts them all.
void World::restart_those_without_state() {
  std::vector<size_t> slots;
  for (const auto& site : sites) {
    if (site && site->observer.blocked.cause == Cause::state_lost) slots.push_back(site->slot);
  }
  if (slots.empty()) state_seen_ = now();
  if (now() - state_seen_ < 2s) return;
  state_seen_ = now();
  for (const size_t slot : slots) crash(slot);
  for (const size_t slot : slots) launch(slot);
}

void World::start_other_run() {
  const size_t slot = conditions().other_run_slot();
  other_run_.emplace(ElectionConfig{.run = "another",
                                    .self = {.id = 1, .address = name_of(slot), .standalone = true},
                                    .holds_seed = true,
                                    .heartbeat_timeout = kHeartbeat},
                     std::nullopt, now());
  const auto on_message = [this, slot](ConnectionId connection, Message message) {
    other_run_->on_message(now(), connection, std::move(message));
    for (const Action& action : other_run_->take_actions()) network.act(slot, action);
  };
  network.listen(slot, launcher_,
                 {on_message, [](ConnectionId, ConnectionError) {}, [](ConnectionId) {},
                  [] { return std::string(); }});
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

void World::throttle(size_t a, size_t b, double bytes_per_second) {
  environment.speeds[{a, b}] = environment.speeds[{b, a}] = bytes_per_second;
}

void World::throttle(size_t slot, double bytes_per_second) {
  environment.say(slot, "has a link of ", bytes_per_second, " bytes a second");
  for (size_t other = 0; other < sites.size(); ++other) {
    if (other != slot) throttle(slot, other, bytes_per_second);
  }
}

void World::heal() {
  environment.blocked.clear();
  environment.speeds.clear();
  environment.hello_times.clear();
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
            "the islands do not become one run that makes progress", conditions().deadline + 10s);
}

}  // namespace zeroband::simulation
