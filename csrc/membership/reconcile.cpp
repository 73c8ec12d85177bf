// The coordinator's cycle: from the latest reports to views and commits.
#include "membership/coordinator.h"

namespace zeroband {
namespace {

constexpr size_t kRememberedOutcomes = 16;
constexpr size_t kRememberedEvents = 32;

// All that shapes the bytes of an operation: if any of it changes, the attempt does.
auto terms_of(const View& view) {
  std::vector<std::tuple<Id, int32_t, Id, double, double>> terms;
  for (const Place& place : view.places) {
    if (place.taking_part) {
      terms.emplace_back(place.id, place.index, place.layout, place.share, place.scale);
    }
  }
  return std::tuple(terms, view.layout_ids, view.state.id);
}

}  // namespace

void Coordinator::reconcile() {
  do {
    settle_contenders();
    repeat_outcomes();
    if (!awaited_.empty()) return;
    screen(group_);
    send_corrections();
    if (drop_refused()) continue;
    if (const Seat* source = settle_state(group_, mix(salt_, ++serial_))) {
      // The rest of that island's group is on its way: its work must not be left out.
      if (group_.started && source->report.active && !source->has_view) {
        for (const Peer& peer : source->peers) {
          await(peer, Time(source->profile.heartbeat_timeout_ms));
        }
      }
      continue;
    }
    assign_indices(group_);
    assign_roles(group_, now_);
    publish();
    if (!judge()) return;
  } while (true);
}

// If anyone committed a ballot, so does every island that voted on it.
void Coordinator::repeat_outcomes() {
  for (Seat& seat : group_.seats) {
    if (!seat.report.vote) continue;
    const auto found = std::ranges::find(outcomes_, seat.report.vote->ballot, &Outcome::ballot);
    if (found != outcomes_.end()) deliver(seat, *found, true);
  }
}

void Coordinator::send_corrections() {
  for (Seat& seat : group_.seats) {
    auto model = std::exchange(seat.correction, std::nullopt);
    if (!model) continue;
    seat.report.operation.reset();
    deliver(seat, {.error = "the run has another model", .state = group_.state, .model = model},
            true);
  }
}

bool Coordinator::drop_refused() {
  const auto refused = group_.select([](const Seat& seat) { return !seat.refusal.empty(); });
  for (const Seat* seat : refused) {
    refuse(seat->connection, seat->name(), seat->refusal);
    unseat(*seat, "");
  }
  return !refused.empty();
}

void Coordinator::publish() {
  if (group_.state.end != 0 || outranks(group_.state, group_.ended)) {
    group_.ended = group_.state.end != 0 ? group_.state : Lineage();
  }
  View next{.host = host(),
            .started = group_.started,
            .attempt = view_.attempt,
            .salt = salt_,
            .sequence = view_.sequence,
            .state = group_.state,
            .next_index = group_.next_index,
            .ended = group_.ended};
  std::map<Id, const Layout*> layouts;
  uint64_t highest_attempt = view_.attempt;
  for (Seat& seat : group_.seats) {
    seat.place.accepts = seat.report.accepts;
    next.places.push_back(seat.place);
    if (seat.place.layout != 0) layouts[seat.layout] = &seat.offer->layout;
    highest_attempt = std::max(highest_attempt, seat.report.attempt);
    redo_ = redo_ || (seat.place.taking_part && seat.report.failed == view_.ballot());
  }
  std::ranges::sort(next.places, [](const Place& a, const Place& b) {
    return std::tuple(a.role != Role::active, a.seniority, std::string_view(a.name)) <
           std::tuple(b.role != Role::active, b.seniority, std::string_view(b.name));
  });
  for (const auto& [id, layout] : layouts) next.layout_ids.push_back(id);
  if (std::exchange(redo_, false) || terms_of(next) != terms_of(view_) || view_.attempt == 0) {
    next.attempt = highest_attempt + 1;
    next.sequence = 0;
  }
  const bool changed = next.attempt != view_.attempt || next.places != view_.places ||
                       next.state != view_.state || next.started != view_.started ||
                       !group_.reasons.empty();
  next.reasons = std::exchange(group_.reasons, {});
  for (const std::string& reason : next.reasons) {
    events_.emplace_back(now_, reason);
    if (events_.size() > kRememberedEvents) events_.pop_front();
  }
  view_ = std::move(next);
  for (Seat& seat : group_.seats) {
    if (!changed && seat.has_view) continue;
    View copy = view_;
    copy.serial = ++serial_;
    if (seat.layouts_sent != view_.layout_ids) {
      for (const auto& [id, layout] : layouts) copy.layouts.push_back(*layout);
      seat.layouts_sent = view_.layout_ids;
    }
    seat.has_view = true;
    letters_.push_back({seat.connection, std::move(copy)});
  }
}

// True if the votes changed anything.
bool Coordinator::judge() {
  const auto voters = group_.participants();
  if (voters.empty()) return false;
  const std::string mismatch = call_mismatch(voters);
  const OpKind kind = voters.front()->pending(OpKind::call) ? OpKind::call : OpKind::round;
  if (mismatch.empty() && !std::ranges::all_of(voters, [&](const Seat* seat) {
        return seat->pending(kind) && seat->report.vote &&
               seat->report.vote->ballot == view_.ballot();
      })) {
    return false;
  }
  if (kind == OpKind::round) {
    const auto corrupt = digest_minority(voters);
    for (Seat* seat : corrupt) {
      group_.reasons.push_back("the digest of " + seat->name() + " differs: repairing its state");
      seat->report.state.id = seat->report.fetched = 0;
      seat->report.warm = false;
      seat->must_see = ++serial_;
      letters_.push_back({seat->connection, Discard{serial_}});
    }
    redo_ = !corrupt.empty() || rescale(voters, group_.reasons);
    if (redo_) return true;
  }
  Outcome outcome = conclude(voters, group_.state, view_.ballot());
  outcome.error = mismatch;
  group_.state = view_.state = outcome.state;
  view_.sequence += 1;
  remember(outcome);
  for (Seat& seat : group_.seats) {
    deliver(seat, outcome, seat.place.taking_part);
    if (kind == OpKind::round) seat.place.scale = 1;
  }
  return true;
}

void Coordinator::remember(const Outcome& outcome) {
  if (std::ranges::find(outcomes_, outcome.ballot, &Outcome::ballot) != outcomes_.end()) return;
  outcomes_.push_back(outcome);
  if (outcomes_.size() > kRememberedOutcomes) outcomes_.pop_front();
}

void Coordinator::deliver(Seat& seat, Outcome outcome, bool ends_operation) {
  outcome.serial = ++serial_;
  if (ends_operation) {
    if (seat.pending(OpKind::round)) seat.report.state = outcome.state;
    seat.report.operation.reset();
    seat.report.vote.reset();
    seat.must_see = serial_;
    seat.fresh = seat.distrusted = false;
  }
  letters_.push_back({seat.connection, std::move(outcome)});
}

}  // namespace zeroband
