// What all simulated processes share: time, chance, the paths between sites, and the reference.
#pragma once

#include <cmath>
#include <iostream>

#include "conditions.h"
#include "kernels/digest.h"
#include "reference.h"

namespace zeroband::simulation {

class SimulatedTransport;

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}

  uint64_t below(uint64_t limit) { return mix(seed_, ++rolls_) % limit; }
  bool one_in(uint64_t count) { return below(count) == 0; }
  Time up_to(Time longest) { return Time(below(longest.count() + 1)); }

 private:
  uint64_t seed_;
  uint64_t rolls_ = 0;
};

// A slot is a machine, on which islands are launched one after another. Its name is its address.
inline std::string name_of(size_t slot) { return "s" + std::to_string(1000 + slot); }
inline size_t slot_of(const std::string& name) { return std::stoul(name.substr(1)) - 1000; }

// A process that passes a connection on. The connection ends with it.
struct Hop {
  size_t slot;
  const Process* process;
};

struct Environment {
  Environment(uint64_t own_seed, Conditions given)
      : seed(own_seed), conditions(std::move(given)), dice(mix(seed, 0)), reference(conditions) {}

  [[nodiscard]] Time now() const { return clock.now(); }
  // "seed" belongs to the standalone coordinator, or else to the first island.
  [[nodiscard]] size_t slot_at(const std::string& address) const {
    return address == "seed" ? conditions.seed_slot() : slot_of(address);
  }
  // Between the threads and ranks of one island.
  Time local_delay() { return dice.up_to(2ms); }
  Time network_delay() { return dice.up_to(conditions.longest_delay); }

  [[nodiscard]] bool passes(size_t from, size_t to) const {
    return from == to || !blocked.contains({from, to});
  }
  [[nodiscard]] bool linked(size_t a, size_t b) const { return passes(a, b) && passes(b, a); }
  [[nodiscard]] bool may_dial(size_t from, size_t to) const {
    return linked(from, to) && !conditions.dial_out_only.contains(to);
  }

  [[nodiscard]] bool passes(size_t from, std::span<const Hop> hops, size_t to) const {
    for (const Hop& hop : hops) {
      if (!hop.process->alive || clock.frozen(*hop.process) ||
          !passes(std::exchange(from, hop.slot), hop.slot))
        return false;
    }
    return passes(from, to);
  }
  // Of one connection, in bytes of payload.
  [[nodiscard]] double bytes_per_second(size_t from, size_t to) const {
    const auto found = speeds.find({from, to});
    return found == speeds.end() ? INFINITY : found->second;
  }

  template <class... Words>
  void say(size_t slot, const Words&... words) const {
    if (!conditions.verbose) return;
    std::cout << (now() - Clock::kStart).count() << " ms " << name_of(slot) << ": ";
    (std::cout << ... << words) << '\n';
  }

  uint64_t seed;
  Conditions conditions;
  Dice dice;
  Clock clock;
  Reference reference;
  std::set<std::pair<size_t, size_t>> blocked;                       // From one slot to another.
  std::map<std::pair<Id, uint32_t>, SimulatedTransport*> listeners;  // By island and rank.
  std::map<std::pair<size_t, size_t>, double> speeds;                // Where there is a limit.
  std::map<size_t, Time> hello_times;           // By slot, where an offer is slow to cross.
  std::map<size_t, Process*> relays;            // By slot.
  std::map<size_t, std::string> name_suffixes;  // By slot, once the user has renamed its island.
  size_t living_islands = 0;
  uint64_t least_work = 0;  // That of a sound copy which has long been within reach.
  bool memory_damaged = false;
  bool updates_spoilt = false;
  Time last_request = Time::max();  // No island asks for a revision after this.
  uint64_t missed_ends = 0;         // Islands that halted because the final model was gone.
  // If set, the time spent in membership code is added up here.
  std::optional<std::chrono::duration<double>> membership_time;
};

}  // namespace zeroband::simulation
