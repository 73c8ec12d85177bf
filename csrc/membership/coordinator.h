// The coordinator of a run, or of one side of a split: messages and ticks in, messages out.
//
// Whatever happens, it updates its roster and then runs one cycle, reconcile(), which draws every
// decision from the roster as it now is.
#pragma once

#include <deque>

#include "membership/connections.h"
#include "membership/number_history.h"
#include "membership/run_status.h"
#include "membership/view_publisher.h"

namespace zeroband {

class Coordinator {
 public:
  Coordinator(CoordinatorInfo self, Id salt) : self_(std::move(self)), publisher_(salt) {}
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  void on_hello(Time now, ConnectionId connection, Hello hello);
  void on_report(Time now, ConnectionId connection, Report report);
  // `how` completes a sentence that begins with the island's name.
  void on_gone(Time now, ConnectionId connection, EventKind kind, const std::string& how);
  void on_heard(Time now, ConnectionId connection);
  RunStatus on_request(Time now, const StatusRequest& request);
  void tick(Time now);

  // This awaited island will not come.
  void on_dead(Id island) { connections_.stop_awaiting(island); }
  // Others may have gone on without this process: they must say hello again before any commit.
  void on_pause(Time now, ConnectionId own, Time hold);

  std::vector<Send> take_sends() { return outbox_.take(); }
  [[nodiscard]] const Connections& connections() const { return connections_; }
  [[nodiscard]] bool has_island_at(const std::string& address) const;
  [[nodiscard]] CoordinatorInfo info() const;

 private:
  [[nodiscard]] bool calls_for_decision(const IslandRecord& island, Report before) const;
  void reconcile(Time now);
  bool apply_screening();
  bool update_state(Time now);
  bool apply_deadlines(Time now);
  bool commit_concurrent_call();
  bool commit_operation(Time now);
  bool must_redo_round(const Islands& voters);

  void remember(Outcome outcome);
  [[nodiscard]] const Outcome* remembered(const std::optional<Vote>& vote) const;
  void repeat_outcomes();
  void end_operation(IslandRecord& island, Outcome outcome);
  void end_concurrent_call(IslandRecord& island, Outcome outcome);

  void ping(Time now);
  std::string waiting(Time now);

  CoordinatorInfo self_;
  Roster roster_;
  Outbox outbox_;
  Connections connections_{roster_, outbox_};
  ViewPublisher publisher_;
  EventLog log_;
  NumberHistory history_;
  std::deque<Outcome> outcomes_;  // The latest commits, here or under an earlier coordinator.
  // One decision can lead to another, so ticks repeat the cycle until it changes nothing.
  bool settled_ = false;
  Time reconciled_{};
  bool speeds_changed_ = false;  // Since the last cycle, so other shares may now be better.
};

}  // namespace zeroband
