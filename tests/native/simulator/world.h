// A simulated run, as a scenario drives it.
//
// Everything between the script and the sockets is the real code: schedule, data plane, all-reduce,
// state transfer and membership. What checks it is in four files: reference.h for values,
// timetable.h for the schedule, observer.h for commits and adoptions, and watchdog.h for deadlines.
#pragma once

#include "site.h"
#include "watchdog.h"

namespace zeroband::simulation {

class World {
 public:
  World(uint64_t seed, Conditions conditions);

  void launch(size_t slot, const std::optional<Checkpoint>& checkpoint = std::nullopt);
  void launch_all();
  void crash(size_t slot, bool power_cut = false);
  void leave(size_t slot);
  void block(size_t from, size_t to) { environment.blocked.emplace(from, to); }
  void split(const std::set<size_t>& side);
  // Limits each connection between the two, or of the one.
  void throttle(size_t a, size_t b, double bytes_per_second);
  void throttle(size_t slot, double bytes_per_second);
  void heal();

  void run_for(Time duration);
  // `done` is asked after every task.
  void run_until(const std::function<bool()>& done, const char* otherwise, Time limit = 40s);
  // Until every island has been in this many commits that all of them were in.
  void converge(uint64_t wanted = 3);

  [[nodiscard]] Time now() const { return environment.now(); }
  [[nodiscard]] const Conditions& conditions() const { return environment.conditions; }
  Dice& dice() { return environment.dice; }
  [[nodiscard]] Observer& observer(size_t slot) const { return sites.at(slot)->observer; }
  [[nodiscard]] Script& script(size_t slot) const { return *sites.at(slot)->script; }
  // True if it holds for every living island.
  template <class Predicate>
  [[nodiscard]] bool all_islands(Predicate holds) const {
    return std::ranges::all_of(std::span(sites).first(conditions().islands),
                               [&](const auto& site) { return !site || holds(*site); });
  }

  Environment environment;
  ControlNetwork network;
  std::vector<std::unique_ptr<Site>> sites;  // By slot.
  bool restarts = true;                      // Islands that stop are launched again.

 private:
  void tick();
  void restart_stopped();
  void restart_those_without_state();
  void start_other_run();

  Process& launcher_;
  Watchdog watchdog_;
  Time state_seen_;  // When no island last waited for a lost state.
  std::optional<Election> other_run_;
};

}  // namespace zeroband::simulation
