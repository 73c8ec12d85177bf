#include "membership/coordinator.h"

#include "base/text.h"
#include "membership/admission.h"
#include "membership/commit.h"
#include "membership/deadlines.h"
#include "membership/digests.h"
#include "membership/indices.h"
#include "membership/outliers.h"
#include "membership/participation.h"
#include "membership/state_choice.h"
#include "membership/steering.h"
#include "membership/waiting.h"

namespace zeroband {
namespace {

constexpr size_t kRememberedOutcomes = 32;
// While any island waits, deadlines are looked at this often.
constexpr Time kDeadlinePeriod{100};

std::vector<Phase> phases_of(const Roster& roster) {
  std::vector<Phase> phases;
  phases.reserve(roster.islands.size());
  for (const IslandRecord& island : roster.islands) phases.push_back(island.phase());
  return phases;
}

}  // namespace

void Coordinator::on_hello(Time now, ConnectionId connection, Hello hello) {
  learn_orders(roster_, hello.orders, now);
  connections_.on_hello(connection, std::move(hello));
  reconcile(now);
}

void Coordinator::on_report(Time now, ConnectionId connection, Report report) {
  IslandRecord* island = roster_.find(connection);
  if (island == nullptr) return connections_.on_contender_report(connection, std::move(report));
  island->heard = now;
  if (island->is_stale(report) || !plausible(report)) return;
  Report before = island->report();
  island->note_times(now, report);
  if (report.metrics.bytes_per_second != before.metrics.bytes_per_second) speeds_changed_ = true;
  island->progress.observe(now, before.metrics, report.metrics);
  // A joiner's first step is taken on its own weights, whose loss would dwarf the run's.
  if (report.metrics.steps > 1 || roster_.state.step == 0) {
    history_.add(now, island->name(), before.metrics.numbers, report.metrics.numbers);
  }
  island->set_report(std::move(report));
  if (calls_for_decision(*island, std::move(before))) reconcile(now);
}

// A cycle takes time in proportion to the number of islands, and each of them reports several times
// a round. So there is none for a heartbeat, for an arrival at the operation that is under way, or
// for any vote but the last.
bool Coordinator::calls_for_decision(const IslandRecord& island, Report before) const {
  if (connections_.has_contenders()) return true;
  const Report& report = island.report();
  before.seen = report.seen;
  before.attempt = report.attempt;
  before.metrics = report.metrics;
  before.backlogged = report.backlogged;
  before.heard = report.heard;
  before.calls_beside = report.calls_beside;
  if (before == report) return false;
  if (!before.operation && follows_the_others(roster_, island)) before.operation = report.operation;
  before.vote = report.vote;
  before.call = report.call;
  if (before != report || remembered(report.vote) != nullptr) return true;
  if (report.call && (report.call->failed != 0 || remembered(report.call->vote) != nullptr)) {
    return true;
  }
  const View& view = publisher_.view();
  return all_voted(roster_, view) || all_voted_on_concurrent_call(roster_, view);
}

void Coordinator::on_gone(Time now, ConnectionId connection, EventKind kind,
                          const std::string& how) {
  if (connections_.on_gone(connection, kind, how)) reconcile(now);
}

void Coordinator::on_pause(Time now, ConnectionId own, Time hold) {
  self_.accepts = info().accepts;  // It still does, though its roster is about to be emptied.
  connections_.reset(now, own, hold);
  settled_ = false;
}

void Coordinator::on_heard(Time now, ConnectionId connection) {
  if (IslandRecord* island = roster_.find(connection)) island->heard = now;
}

void Coordinator::tick(Time now) {
  const bool lapsed = expire_orders(roster_, now);
  const bool expired = connections_.expire(now) || lapsed;
  const bool may_rebalance = speeds_changed_ && !roster_.any(&IslandRecord::waits_for_others);
  const bool due =
      now - reconciled_ >= kDeadlinePeriod && roster_.any([&](const IslandRecord& island) {
        return island.report().operation && now - island.operation_since >= kDeadlinePeriod;
      });
  if (expired || !settled_ || may_rebalance || due) reconcile(now);
  ping(now);
}

void Coordinator::reconcile(Time now) {
  const std::vector<Phase> phases = phases_of(roster_);
  bool changed = false;
  settled_ = speeds_changed_ = false;
  reconciled_ = now;
  for (;; changed = true) {
    for (Outcome& outcome : connections_.settle_contenders(now)) remember(std::move(outcome));
    repeat_outcomes();
    if (connections_.awaits_anyone()) return;
    if (apply_screening() || update_state(now) || apply_deadlines(now)) continue;
    assign_indices(roster_);
    decide_participation(roster_, now);
    log_.add(now, roster_.events);
    const uint64_t attempt = publisher_.view().attempt;
    changed = publisher_.publish(roster_, info(), outbox_) || changed;
    if (publisher_.view().attempt != attempt) roster_.attempt_since = now;
    // The call goes first: after the round's commit its ballot would be void.
    if (!commit_concurrent_call() && !commit_operation(now)) break;
  }
  settled_ = !changed && phases == phases_of(roster_);
}

// True if any island was refused.
bool Coordinator::apply_screening() {
  Screening screening = screen(roster_);
  for (const auto& [island, run] : screening.corrected) {
    end_operation(*island, {.error = {"the run has another model"},
                            .state = roster_.state,
                            .model = run->model,
                            .policy = run->policy});
  }
  for (const auto& [island, reason] : screening.refused) connections_.refuse(*island, reason);
  return !screening.refused.empty();
}

// True if the run has changed to some island's state.
bool Coordinator::update_state(Time now) {
  const IslandRecord* source =
      choose_state(roster_, mix(publisher_.view().salt, outbox_.next_serial()), now);
  if (source == nullptr) return false;
  roster_.state_since = now;
  // It is the first to arrive from the other side of a split. The work of the rest must count too.
  if (roster_.started && source->report().active && !source->has_view) {
    connections_.await_peers_of(*source, now);
  }
  return true;
}

// True if any island was refused.
bool Coordinator::apply_deadlines(Time now) {
  const Refusals refusals = enforce_deadlines(roster_, now);
  for (const auto& [island, reason] : refusals) connections_.refuse(*island, reason);
  return !refusals.empty();
}

bool Coordinator::commit_concurrent_call() {
  const View& view = publisher_.view();
  if (!all_voted_on_concurrent_call(roster_, view)) return false;
  const Islands voters = roster_.participants();
  const Outcome outcome = concurrent_call_outcome(voters, roster_.state, view.concurrent_ballot());
  publisher_.count_concurrent_commit();
  remember(outcome);
  for (IslandRecord* voter : voters) end_concurrent_call(*voter, outcome);
  return true;
}

// True if the votes changed anything.
bool Coordinator::commit_operation(Time now) {
  const View& view = publisher_.view();
  const Islands voters = roster_.participants();
  if (!all_voted(roster_, view) && !call_mismatch(voters)) return false;
  const bool is_round = voters.front()->pending(OpKind::round);
  if (is_round && must_redo_round(voters)) {
    roster_.redo = true;
    return true;
  }
  if (is_round && !(lagging_joiners(roster_, now).empty() && missed_islands(roster_).empty())) {
    return false;
  }
  Outcome outcome = is_round ? round_outcome(roster_, view.ballot(), now)
                             : call_outcome(voters, roster_.state, view.ballot());
  note_commit(roster_, now, is_round);
  roster_.state = outcome.state;
  publisher_.count_commit(outcome.state);
  remember(outcome);
  for (IslandRecord& island : roster_.islands) {
    if (is_round) island.view.scale = 1;
    if (island.view.taking_part) {
      end_operation(island, outcome);
    } else {
      outcome.serial = outbox_.next_serial();
      outbox_.send(island.connection, outcome);
    }
  }
  return true;
}

// Has corrupt states discarded or, if there are none, bad updates scaled down.
bool Coordinator::must_redo_round(const Islands& voters) {
  const auto [corrupt, deadlock] = judge_digests(voters);
  if (deadlock) {
    for (const IslandRecord* voter : voters) connections_.refuse(*voter, deadlock);
    return true;
  }
  for (IslandRecord* island : corrupt) {
    roster_.log(EventKind::state_repaired,
                "the digest of " + island->name() + " differs: repairing its state");
    const Discard discard{outbox_.next_serial()};
    island->on_discard_sent(discard);
    outbox_.send(island->connection, discard);
  }
  return !corrupt.empty() || rescale(voters, roster_);
}

void Coordinator::remember(Outcome outcome) {
  if (std::ranges::find(outcomes_, outcome.ballot, &Outcome::ballot) != outcomes_.end()) return;
  outcomes_.push_back(std::move(outcome));
  if (outcomes_.size() > kRememberedOutcomes) outcomes_.pop_front();
}

const Outcome* Coordinator::remembered(const std::optional<Vote>& vote) const {
  if (!vote) return nullptr;
  const auto found = std::ranges::find(outcomes_, vote->ballot, &Outcome::ballot);
  return found == outcomes_.end() ? nullptr : &*found;
}

// If any island has committed a ballot, so does every island that voted on it. A concurrent call
// comes before its round, as it did at the commit.
void Coordinator::repeat_outcomes() {
  for (IslandRecord& island : roster_.islands) {
    const Report& report = island.report();
    if (const Outcome* outcome = report.call ? remembered(report.call->vote) : nullptr) {
      end_concurrent_call(island, *outcome);
    }
    if (const Outcome* outcome = remembered(report.vote)) end_operation(island, *outcome);
  }
}

void Coordinator::end_operation(IslandRecord& island, Outcome outcome) {
  outcome.serial = outbox_.next_serial();
  island.on_outcome_sent(outcome);
  outbox_.send(island.connection, std::move(outcome));
}

void Coordinator::end_concurrent_call(IslandRecord& island, Outcome outcome) {
  outcome.serial = outbox_.next_serial();
  island.on_concurrent_outcome_sent(outcome);
  outbox_.send(island.connection, std::move(outcome));
}

void Coordinator::ping(Time now) {
  const Islands due = roster_.select([&](const IslandRecord& island) {
    return now - island.pinged >= island.heartbeat_timeout() / kBeatsPerTimeout;
  });
  if (due.empty()) return;
  const std::string text = waiting(now);
  uint64_t progress = 0;
  for (const IslandRecord& island : roster_.islands) {
    const Metrics& metrics = island.report().metrics;
    progress += metrics.steps + metrics.bytes_received + metrics.bytes_fetched;
  }
  for (IslandRecord* island : due) {
    island->pinged = now;
    const uint64_t serial = outbox_.next_serial();
    if (!island->timed_ping) island->timed_ping = {serial, now};
    outbox_.send(island->connection, Ping{serial, text, progress});
  }
}

std::string Coordinator::waiting(Time now) {
  std::vector<std::string> names;
  for (const Peer& peer : connections_.awaited()) names.push_back(peer.name);
  return names.empty() ? whom_awaited(roster_, now)
                       : list_of(names) + " to find the new coordinator";
}

bool Coordinator::has_island_at(const std::string& address) const {
  return roster_.any(
      [&](const IslandRecord& island) { return island.profile.addresses.front() == address; });
}

CoordinatorInfo Coordinator::info() const {
  CoordinatorInfo info = self_;
  info.islands = static_cast<uint32_t>(roster_.islands.size());
  info.accepts = info.accepts || info.islands > 1;
  return info;
}

RunStatus Coordinator::on_request(Time now, const StatusRequest& request) {
  std::string refusal;
  if (const std::optional<Order>& order = request.order) {
    // An island that is awaited may know of other orders. The command will ask again.
    const Order* known = latest_order(roster_.orders, order->kind, order->island);
    if (!connections_.awaits_anyone() || (known != nullptr && known->id == order->id)) {
      refusal = take_order(roster_, *order, self_, connections_.has_had(order->island), now);
      reconcile(now);
    }
  }
  RunStatus status = status_of(roster_, log_, now);
  status.refusal = std::move(refusal);
  if (request.with_history) status.history = history_.all();
  status.coordinator = self_.name;
  status.waiting = waiting(now);
  return status;
}

}  // namespace zeroband
