#include "membership/deadlines.h"

#include <algorithm>
#include <cmath>

#include "membership/slow_links.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr int kTimeoutsRemembered = 10;
// Once may be an evaluation. An island that is late again at once would be so in every period.
constexpr uint32_t kMostMissedRounds = 2;
// Islands that begin to train within this time of each other have started together.
constexpr Time kLongLead = 2s;

Time round_timeout_of(const Islands& islands) {
  return std::ranges::min(islands, {}, &IslandRecord::round_timeout)->round_timeout();
}

Reason snapshot_too_slow() {
  return {
      "its link cannot bring it the weights and optimizer state within ZEROBAND_ROUND_TIMEOUT, and "
      "in ddp and dpu modes the run stands still meanwhile. Use ZEROBAND_MODE=diloco, or raise "
      "that timeout at every island; once the link is faster, start it under another "
      "ZEROBAND_ISLAND",
      Cause::too_slow};
}

Reason always_late() {
  return {
      "it has twice running come to a round more than ZEROBAND_ROUND_TIMEOUT after the others, so "
      "its steps never count. Raise that timeout, or give ZEROBAND_SYNC_EVERY as a time, at every "
      "island",
      Cause::too_slow};
}

class Enforcer {
 public:
  Enforcer(Roster& roster, Time now) : roster_(roster), now_(now) {}

  Refusals run() {
    std::erase_if(roster_.too_slow, [&](const auto& each) { return each.second < now_; });
    for (IslandRecord& island : roster_.islands) {
      if (island.excused_until.value_or(now_) < now_) island.excused_until.reset();
    }
    note_trailing();
    review_arrivals();
    review_transfer();
    for (IslandRecord& island : roster_.islands) {
      const bool needs_snapshot = island.pauses_run() && !island.active() &&
                                  !roster_.holds(island) && island.report().operation &&
                                  !island.pending(OpKind::call);
      if (needs_snapshot && roster_.too_slow.contains(island.name()))
        refuse(island, snapshot_too_slow());
      if (island.missed_rounds >= kMostMissedRounds && island.pending(OpKind::round) &&
          !roster_.holds(island)) {
        refuse(island, always_late());
      }
    }
    return refusals_;
  }

 private:
  void refuse(IslandRecord& island, Reason reason) {
    if (std::ranges::find(refusals_, &island, &Refusals::value_type::first) == refusals_.end()) {
      refusals_.emplace_back(&island, std::move(reason));
    }
  }

  void remember(const IslandRecord& island, Time timeout) {
    roster_.too_slow[island.name()] = now_ + (kTimeoutsRemembered * timeout);
  }

  static void drop(IslandRecord& island) {
    island.apply(Overdue{});
    island.view.founder = island.caught_up = false;
  }

  // An island that has the run's state already starts to train at once, wherever the others are.
  void note_trailing() {
    for (IslandRecord& island : roster_.islands) {
      if (island.trails || island.phase() != Phase::admitted || island.report().operation) continue;
      island.trails = roster_.any([&](const IslandRecord& other) {
        return other.phase() == Phase::active &&
               other.progress.lead() > std::min(kLongLead, other.round_timeout() / 2);
      });
    }
  }

  // With H as a time, an island that has yet to learn its pace comes to the round early.
  [[nodiscard]] Time waited_by(const IslandRecord& island) const {
    const std::chrono::duration<double> period(
        island.pending(OpKind::round) ? std::min(roster_.state.plan.seconds, 1e9) : 0);
    const Time due = period.count() > 0
                         ? roster_.state_since + std::chrono::duration_cast<Time>(period)
                         : island.operation_since;
    return now_ - std::max(island.operation_since, due);
  }

  // At its rate so far, the download will take well over the timeout.
  [[nodiscard]] bool is_hopeless(const IslandRecord& island, Time timeout) const {
    const auto& first = island.progress.first_sample;
    if (!first || now_ - first->at < island.heartbeat_timeout()) return false;
    const double gained = island.report().metrics.fetched - first->fetched;
    return gained > 0 && 2 * gained * timeout < now_ - first->at;
  }

  [[nodiscard]] bool is_tuned(const IslandRecord& island) const {
    return roster_.state.plan.grace != 0 && island.offer;
  }

  // Not where a script waits for all of them: in sync(), at the end, or in a call of its own.
  [[nodiscard]] bool may_go_on_without(const IslandRecord& island, const Islands& waiting) const {
    const StateVersion& state = roster_.state;
    if (!is_tuned(island) || state.revising) return false;
    Time since = Time::max();
    double pace = island.pace;
    for (const IslandRecord* other : waiting) {
      const Operation& operation = *other->report().operation;
      const bool needs_all = operation.kind == OpKind::call && !operation.excuses;
      if (operation.gathers() || operation.in_lockstep || operation.revises || needs_all) {
        return false;
      }
      since = std::min(since, other->operation_since);
      pace = std::max(pace, other->pace);
    }
    // An island can come only at the end of a step. One that is late again as soon as it has caught
    // up gets twice the time, or its steps might never count.
    const double grace = std::ldexp(state.plan.grace + (2 * pace), island.excuses);
    // Its report may be queued behind its data, and while rounds overlap nobody waits for it.
    const Time queued = state.plan.most_overlap != 0 ? roster_.last_transfer : Time(0);
    return now_ - since - queued > std::chrono::duration<double>(grace);
  }

  void excuse(IslandRecord& island, Time timeout) {
    drop(island);
    island.trails = false;
    island.excuses += 1;
    if (std::exchange(island.excused_until, now_ + timeout)) return;
    roster_.log(
        EventKind::late,
        island.name() + " is late: going on without it. Its steps will count in a later round");
  }

  void review_arrivals() {
    const Islands waiting = roster_.select(&IslandRecord::waits_for_others);
    if (waiting.empty()) return;
    const Time timeout = round_timeout_of(waiting);
    Time longest_wait{};
    bool overdue = false;
    for (const IslandRecord* island : waiting) {
      if (island->pending(OpKind::round)) longest_wait = std::max(longest_wait, waited_by(*island));
      overdue = overdue || waited_by(*island) > island->round_timeout();
    }
    for (IslandRecord* island : roster_.select(&IslandRecord::absent)) {
      const bool fetches = is_entering(island->phase());
      if (fetches && island->pauses_run() && (overdue || is_hopeless(*island, timeout))) {
        remember(*island, timeout);
        drop(*island);
      } else if (overdue) {
        if (fetches && !island->view.founder) remember(*island, timeout);
        if (!fetches && longest_wait > Time(0)) island->missed_rounds += 1;
        drop(*island);
        roster_.log(EventKind::late,
                    island->name() + " is later than ZEROBAND_ROUND_TIMEOUT: going on without it");
      } else if (!fetches && may_go_on_without(*island, waiting)) {
        excuse(*island, timeout);
      } else if (!fetches && island->trails == true && longest_wait > roster_.last_transfer &&
                 !is_tuned(*island)) {
        drop(*island);
        island->trails = false;
        roster_.log(EventKind::late,
                    island->name() + " began to train after the others: it joins at a later round");
      }
    }
  }

  void review_transfer() {
    const Islands participants = roster_.participants();
    const auto has_come = [](const IslandRecord* each) {
      return each->active() && !each->absent();
    };
    if (participants.empty() || !std::ranges::all_of(participants, has_come))
      return roster_.transfer.reset();
    std::vector<Id> ids;
    for (const IslandRecord* island : participants) ids.push_back(island->profile.id);
    if (!roster_.transfer || roster_.transfer->participants != ids) roster_.transfer = {ids, now_};
    Roster::Transfer& transfer = *roster_.transfer;
    const auto has_voted = [](const IslandRecord* each) { return each->report().vote.has_value(); };
    if (std::ranges::all_of(participants, has_voted)) {
      transfer.voted_since = transfer.voted_since.value_or(now_);
      const Time timeout = round_timeout_of(participants);
      if (now_ - *transfer.voted_since > timeout) give_up_on_joiners(timeout);
    } else if (participants.size() > 1) {
      transfer.voted_since.reset();
      if (!review_links(participants, transfer)) review_progress(participants, transfer);
    }
  }

  void give_up_on_joiners(Time timeout) {
    for (const IslandRecord* joiner : lagging_joiners(roster_, now_)) {
      remember(*joiner, timeout);
      roster_.log(EventKind::slow_link, "the link of " + joiner->name() +
                                            " takes longer than ZEROBAND_ROUND_TIMEOUT for one "
                                            "round: no longer waiting for it to catch up");
    }
  }

  // True if it has acted.
  bool review_links(const Islands& participants, Roster::Transfer& transfer) {
    const SlowLinks slow = slow_links(participants);
    if (std::exchange(transfer.suspect, slow.text()) != transfer.suspect)
      transfer.suspect_since = now_;
    const Time taken = now_ - transfer.since;
    // When all links are slow, one of them is still the last to finish.
    if (transfer.suspect.empty() || 2 * (now_ - transfer.suspect_since) < taken) return false;
    const Time timeout = round_timeout_of(participants);
    // A link that has held the run up before gets little more than the usual time.
    const bool unusual =
        taken > (2 * roster_.last_transfer) + participants.front()->heartbeat_timeout();
    bool overdue = taken > timeout;
    for (IslandRecord* island : slow.islands) {
      overdue = overdue || (unusual && now_ < island->slow_path_until);
      if (!roster_.too_slow.contains(island->name()) || !(unusual || overdue)) continue;
      refuse(*island, {"its link is still too slow for the run's rounds. Repair the link, or send "
                       "less with ZEROBAND_CODEC=int4 and more ZEROBAND_FRAGMENTS, or raise "
                       "ZEROBAND_ROUND_TIMEOUT at every island",
                       Cause::too_slow});
      return true;
    }
    if (!overdue) return false;
    roster_.log(EventKind::slow_link,
                transfer.suspect +
                    " has held the others up for ZEROBAND_ROUND_TIMEOUT: going on without it");
    for (IslandRecord* island : slow.islands) leave_out(*island, timeout);
    for (const Islands& pair : slow.islands.empty() ? slow.paths : std::vector<Islands>()) {
      for (IslandRecord* end : pair) end->slow_path_until = now_ + (kTimeoutsRemembered * timeout);
    }
    roster_.transfer.reset();
    return true;
  }

  // A transfer that is slow for all goes on, but not one that stands still.
  void review_progress(const Islands& participants, const Roster::Transfer& transfer) {
    Time moved = transfer.since;
    IslandRecord* newest_unfinished = nullptr;
    for (IslandRecord* island : participants) {
      if (island->view.blocked) return;  // That wait has the island's own deadline.
      moved = std::max(moved, island->progress.received);
      if (!island->report().vote) newest_unfinished = island;
    }
    const Time timeout = round_timeout_of(participants);
    // A broken link is found within two heartbeat timeouts, and has a better remedy.
    if (now_ - moved <= timeout + (2 * newest_unfinished->heartbeat_timeout())) return;
    roster_.log(EventKind::slow_link, "nothing has reached " + newest_unfinished->name() +
                                          " for ZEROBAND_ROUND_TIMEOUT: going on without it");
    leave_out(*newest_unfinished, timeout);
    roster_.transfer.reset();
  }

  void leave_out(IslandRecord& island, Time timeout) {
    remember(island, timeout);
    drop(island);
    island.left_out = true;
  }

  Roster& roster_;
  Time now_;
  Refusals refusals_;
};

}  // namespace

Refusals enforce_deadlines(Roster& roster, Time now) { return Enforcer(roster, now).run(); }

Islands lagging_joiners(Roster& roster, Time now) {
  return roster.select([&](const IslandRecord& island) {
    return island.paced && island.view.role == Role::joining && !island.view.blocked &&
           island.downloads(now) && island.report().kept_up != roster.state.id &&
           !roster.too_slow.contains(island.name());
  });
}

Islands missed_islands(Roster& roster) {
  const bool gathers = roster.any([](const IslandRecord& island) {
    return island.view.taking_part && island.pending(OpKind::round) &&
           island.report().operation->gathers();
  });
  return roster.select([&](const IslandRecord& island) {
    if (!gathers || !island.excused_until) return false;
    // One with an earlier model is idle, and once it is back only a commit lets it in.
    if (island.view.role == Role::idle) return !island.report().operation;
    return island.view.role == Role::joining &&
           (!island.report().ready || island.report().fetched != roster.state.id);
  });
}

void note_commit(Roster& roster, Time now, bool is_round) {
  const std::optional<Roster::Transfer> transfer = std::exchange(roster.transfer, std::nullopt);
  for (IslandRecord& island : roster.islands) island.left_out = false;
  if (!is_round) return;
  roster.state_since = now;
  roster.last_transfer = transfer ? transfer->voted_since.value_or(now) - transfer->since : Time(0);
  for (IslandRecord& island : roster.islands) {
    if (island.view.taking_part) {
      roster.too_slow.erase(island.name());
      if (island.report().operation->weight > 0) island.missed_rounds = 0;
    }
    if (island.view.taking_part && !island.report().adopted) {
      island.excused_until.reset();
      island.excuses = 0;
    }
    // One that was too slow must first follow a whole round with nobody waiting for it.
    island.caught_up = island.report().ready && island.report().fetched == roster.state.id &&
                       (island.paced || !roster.too_slow.contains(island.name()));
    island.paced = island.view.role == Role::joining && !island.pauses_run();
  }
}

}  // namespace zeroband
