// One rank's connection to a run, for use from the caller's threads.
//
// Behind it are two loops: one for membership and heartbeats, and one for bulk data, so that
// neither traffic nor the GIL can make an island look dead.
#pragma once

#include "collective/call.h"
#include "run/ticket.h"
#include "run/wire.h"

namespace zeroband {

// The sockets are bound and listening, and become the callee's.
struct Access {
  std::vector<int> listeners;
  std::string token;
  bool insecure = false;
};

struct Job;

class Island {
 public:
  Island(const IslandConfig& config, const Access& access);
  ~Island();

  // Leaves the run. Pending and later operations fail.
  void close();

  void claim_index(int32_t index);
  void prepare_for_calls();
  std::shared_ptr<Ticket> call(Call call);

  void attach(std::shared_ptr<OuterState> state, Lineage lineage, bool adaptable = false);
  // `weights` must stay as they are until the ticket is done.
  std::shared_ptr<Ticket> begin(Operation operation, ShardArrays weights, Id digest);
  void provide_snapshot(std::shared_ptr<Ticket> ticket, Buffer snapshot);
  void set_figures(Figures figures);

  Board& board() { return board_; }
  [[nodiscard]] const IslandConfig& config() const { return config_; }

 private:
  struct Loops;
  std::shared_ptr<Ticket> submit(Job job);
  template <class Task>
  bool with_loops(Task task);

  IslandConfig config_;
  Board board_;
  int process_;
  std::mutex mutex_;
  std::unique_ptr<Loops> loops_;
};

// A coordinator with no island of its own.
class StandaloneCoordinator {
 public:
  // With no run's name, it serves whichever run comes first.
  StandaloneCoordinator(const std::string& run, const std::string& address, Id id,
                        Time heartbeat_timeout, const Access& access);
  ~StandaloneCoordinator();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace zeroband
