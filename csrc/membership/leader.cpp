#include "membership/leader.h"

#include <cmath>
#include <set>

namespace zeroband {
namespace {

std::string describe(const Operation& operation) {
  if (operation.kind == OpKind::call) return operation.signature;
  if (operation.kind == OpKind::join) return "its first optimizer step";
  return "a round after " + std::to_string(operation.weight) + " steps";
}

}  // namespace

Leader::Leader(Node& node, const Profile& profile, Time now)
    : node_(node),
      island_(profile.id),
      heartbeat_timeout_(profile.heartbeat_timeout_ms),
      round_timeout_(profile.round_timeout_ms),
      ranks_(profile.addresses.size(), {.heard = now}),
      ticked_(now) {}

std::vector<Directive> Leader::take_directives() {
  for (Directive& directive : node_.take_directives()) directives_.push_back(std::move(directive));
  return std::exchange(directives_, {});
}

void Leader::on_message(Time now, uint32_t rank, RankMessage message) {
  Rank& from = ranks_.at(rank);
  from.heard = now;
  std::visit(Overloaded{
                 [&](Operation& operation) {
                   from.operation = std::move(operation);
                   submit(now);
                 },
                 [&](const Done& done) {
                   from.done = done;
                   vote(now, done.ballot);
                 },
                 [&](const Failed& failed) {
                   node_.update(now, [&](Member& member) { member.on_failed(failed.ballot); });
                 },
                 [&](const Fetched& fetched) {
                   from.fetched = fetched;
                   report_fetched(now, fetched.serial);
                 },
                 [&](Pulse& pulse) {
                   from.pulse = std::move(pulse);
                   report_pulses(now);
                 },
             },
             message);
}

void Leader::on_exit(Time now, uint32_t rank) {
  node_.update(now, [&](Member& member) {
    member.halt("rank " + std::to_string(rank) + " of this island has exited");
  });
}

void Leader::submit(Time now) {
  std::vector<Operation> operations;
  for (const Rank& rank : ranks_) {
    if (!rank.operation) return;
    operations.push_back(*rank.operation);
  }
  for (Rank& rank : ranks_) rank.operation.reset();
  Operation merged = operations.front();
  std::set<std::string_view> notes{"", operations.front().note};
  for (size_t rank = 1; rank < operations.size(); ++rank) {
    if (describe(operations[rank]) != describe(merged)) {
      directives_.emplace_back(Finish{
          {.error = "the ranks of this island disagree: rank 0 is at " + describe(merged) +
                    ", but rank " + std::to_string(rank) + " at " + describe(operations[rank])}});
      return;
    }
    if (merged.kind == OpKind::call) merged.weight += operations[rank].weight;
    if (notes.insert(operations[rank].note).second) merged.note += "\n" + operations[rank].note;
    merged.revises = merged.revises || operations[rank].revises;
  }
  if (merged.revises) merged.weight = merged.steps = 0;  // The round will move nothing.
  node_.update(now, [&](Member& member) { member.submit(std::move(merged)); });
}

void Leader::vote(Time now, Id ballot) {
  Vote vote{.ballot = ballot};
  double squares = 0;
  for (const Rank& rank : ranks_) {
    if (rank.done.ballot != ballot) return;
    vote.digest += rank.done.digest;
    vote.finite = vote.finite && rank.done.finite;
    squares += rank.done.squares;
  }
  vote.norm = vote.finite ? std::sqrt(squares) : 0;
  node_.update(now, [&](Member& member) { member.on_done(vote); });
}

void Leader::report_fetched(Time now, uint64_t serial) {
  const bool warm = std::ranges::all_of(ranks_, [](const Rank& r) { return r.fetched.warm; });
  const bool complete = std::ranges::all_of(ranks_, [&](const Rank& rank) {
    return rank.fetched.serial == serial && rank.fetched.complete;
  });
  node_.update(now, [&](Member& member) { member.on_fetched(serial, warm, complete); });
}

void Leader::report_pulses(Time now) {
  LinkHealth health{.settled = true, .accepts = ranks_.front().pulse.links.accepts};
  Figures figures = ranks_.front().pulse.figures;
  figures.bytes_sent = 0;
  figures.bytes_per_second = 0;
  std::set<Id> unreachable;
  for (const Rank& rank : ranks_) {
    unreachable.insert(rank.pulse.links.unreachable.begin(), rank.pulse.links.unreachable.end());
    health.settled = health.settled && rank.pulse.links.settled;
    figures.bytes_sent += rank.pulse.figures.bytes_sent;
    figures.bytes_per_second += rank.pulse.figures.bytes_per_second;
  }
  health.unreachable.assign(unreachable.begin(), unreachable.end());
  node_.update(now, [&](Member& member) {
    member.on_links(std::move(health));
    member.on_figures(figures);
  });
}

std::string Leader::trouble(Time now) const {
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (now - ranks_[index].heard > heartbeat_timeout_) {
      return "rank " + std::to_string(index) + " of this island, which is silent";
    }
  }
  for (size_t index = 0; index < ranks_.size(); ++index) {
    const auto& unreachable = ranks_[index].pulse.links.unreachable;
    if (std::ranges::find(unreachable, island_) != unreachable.end()) {
      return "rank " + std::to_string(index) + " of this island to reach its other ranks";
    }
  }
  return "";
}

std::string Leader::stragglers() const {
  std::vector<std::string> late;
  std::string what;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (const auto& operation = ranks_[index].operation) {
      what = describe(*operation);
    } else {
      late.push_back(std::to_string(index));
    }
  }
  return what.empty() ? "" : "rank " + list_of(late) + " of this island to reach " + what;
}

void Leader::tick(Time now) {
  if (now - std::exchange(ticked_, now) > heartbeat_timeout_ / 2) {  // This process was stopped.
    for (Rank& rank : ranks_) rank.heard = now;
    stuck_since_.reset();
  }
  const std::string fault = trouble(now);
  node_.set_present(now, fault.empty());
  const std::string stuck_on = fault.empty() ? stragglers() : fault;
  if (stuck_on != std::exchange(stuck_on_, stuck_on)) {
    directives_.emplace_back(Notice{.waiting = stuck_on, .within_island = true});
    stuck_since_.reset();
  }
  if (!stuck_on.empty() && !stuck_since_) stuck_since_ = now;
  if (stuck_since_ && now - *stuck_since_ > round_timeout_ + heartbeat_timeout_) {
    node_.update(now, [&](Member& member) { member.halt(gave_up_on(stuck_on)); });
  }
}

}  // namespace zeroband
