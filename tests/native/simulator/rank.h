// One process of an island: the real data plane, on a simulated transport and executor.
#pragma once

#include "runtime/data_plane.h"
#include "simulated_transport.h"

namespace zeroband::simulation {

// Runs tasks in any order.
class SimulatedExecutor final : public Executor {
 public:
  SimulatedExecutor(Environment& environment, Process& process)
      : environment_(environment), process_(process) {}

  void post(Task task) override {
    environment_.clock.after(environment_.local_delay(), process_, std::move(task));
  }
  void offload(Task work, Task done) override {
    post([this, work = std::move(work), done = std::move(done)] {
      work();
      post(done);
    });
  }

 private:
  Environment& environment_;
  Process& process_;
};

// Runs tasks in order: a queue between two threads, or a connection within an island.
class OrderedQueue {
 public:
  OrderedQueue(Environment& environment, Process& receiver)
      : environment_(environment), receiver_(receiver) {}

  void post(Task task) {
    latest_ = std::max(latest_, environment_.now() + environment_.local_delay());
    environment_.clock.at(latest_, receiver_, std::move(task));
  }

 private:
  Environment& environment_;
  Process& receiver_;
  Time latest_{};
};

struct Rank {
  Rank(Environment& environment, Process& own, Process& rank_zero, size_t slot,
       const SessionConfig& config, std::function<void(RankMessage)> tell_rank_zero)
      : process(own),
        from_script(environment, own),
        from_rank_zero(environment, own),
        to_rank_zero(environment, rank_zero),
        executor(environment, own),
        transport(environment, own, slot, config.profile.id, config.rank),
        plane(config, transport, executor, status, std::move(tell_rank_zero)) {}

  Process& process;
  OrderedQueue from_script;
  OrderedQueue from_rank_zero;
  OrderedQueue to_rank_zero;
  SimulatedExecutor executor;
  SimulatedTransport transport;
  StatusCell status;
  DataPlane plane;
};

}  // namespace zeroband::simulation
