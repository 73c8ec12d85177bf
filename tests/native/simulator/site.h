// One launch of an island, or of a standalone coordinator. It wires the real classes together as
// runtime/session.cpp does, with simulated queues and connections in place of threads and sockets.
#pragma once

#include "control_network.h"
#include "membership/rank_barrier.h"
#include "script.h"

namespace zeroband::simulation {

class Site {
 public:
  Site(Environment& shared, ControlNetwork& network, size_t own_slot,
       const std::optional<Checkpoint>& checkpoint);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;

  void update(const std::function<void(IslandProtocol&)>& change);
  void say_goodbye();
  void kill(bool power_cut);
  void terminate();
  // All of its processes, or one rank's.
  void freeze(Time duration, std::optional<size_t> rank = std::nullopt);
  [[nodiscard]] bool frozen() const { return environment.clock.frozen(process); }
  [[nodiscard]] bool has_frozen_rank() const;

  Environment& environment;
  const size_t slot;
  const Id id;
  const Sharding sharding;
  Process& process;  // Rank 0's.
  Observer observer;
  std::unique_ptr<Script> script;  // Null, and no ranks, for a standalone coordinator.
  std::vector<std::unique_ptr<Rank>> ranks;

 private:
  void start_island(ElectionConfig config);
  void tick();
  void tick_rank(Rank& rank);
  void tell_rank_zero(uint32_t rank, RankMessage message);
  void direct(Directive directive);
  // Calls into the membership code, and then carries out what it has asked for.
  template <class Event>
  void handle(const Event& event);

  ControlNetwork& network_;
  std::optional<Election> election_;
  std::optional<RankBarrier> barrier_;
};

}  // namespace zeroband::simulation
