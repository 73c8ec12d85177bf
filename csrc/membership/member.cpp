#include "membership/member.h"

#include <algorithm>

namespace zeroband {

Member::Member(Profile profile, int32_t index_wish) : profile_(std::move(profile)) {
  report_.index = index_wish;
}

const Place* Member::place() const { return connected_ ? view_->find(profile_.id) : nullptr; }

void Member::claim_index(int32_t index) {
  if (report_.live) return;
  report_.index = index;
  report_.index_firm = true;
}

void Member::offer(Offer offer, Lineage state) {
  state.model = identify(offer.model);
  if (state.history == 0) state.first = profile_.name;
  next_offer_.emplace(std::move(offer), std::move(state));
}

void Member::submit(Operation operation) {
  if (auto next = std::exchange(next_offer_, std::nullopt)) {
    layout_ = identify(next->first.model, next->first.layout);
    offer_ = std::move(next->first);
    report_.state = std::move(next->second);
    needs_hello_ = true;
  }
  report_.wants_in = true;
  report_.operation = std::move(operation);
  advance();
}

void Member::on_done(const Vote& vote) {
  if (running_.ballot == 0 || vote.ballot != running_.ballot) return;
  if (running_.alone) {
    const Contributor self{profile_.id, profile_.name,
                           static_cast<uint32_t>(profile_.addresses.size()), running_.weight};
    finish({.ballot = vote.ballot, .state = report_.state, .contributors = {self}});
    return;
  }
  report_.vote = vote;
  if (report_.operation->kind == OpKind::round) report_.figures.norm = vote.norm;
}

void Member::on_failed(Id ballot) {
  if (running_.ballot == 0 || ballot != running_.ballot) return;
  if (running_.alone) {
    running_ = {};
    advance();
  } else {
    report_.failed = ballot;
  }
}

void Member::on_fetched(uint64_t serial, bool warm, bool complete) {
  if (serial != fetch_.serial || fetch_.target == 0) return;
  report_.warm = warm;
  report_.fetched = complete ? fetch_.target : 0;
  advance();
}

void Member::on_links(LinkHealth health) { links_ = std::move(health); }

void Member::on_figures(Figures figures) {
  figures.norm = report_.figures.norm;
  report_.figures = figures;
}

void Member::halt(const std::string& reason) {
  if (!std::exchange(halted_, true)) directives_.emplace_back(Halt{reason});
}

void Member::on_view(View view) {
  const Place* own = view.find(profile_.id);
  if (own == nullptr) return;
  report_.seen = view.serial;
  report_.attempt = std::max(report_.attempt, view.attempt);
  report_.active = own->role == Role::active;
  report_.seniority = own->seniority;
  report_.next_index = std::max(report_.next_index, view.next_index);
  // A checkpoint's index is held out for until training starts: its holder may yet give it up.
  if (!report_.index_firm || report_.live) report_.index = own->index;
  if (!own->blocked.empty() || !connected_) notify(own->blocked);
  connected_ = true;
  witness(view.state);
  directives_.emplace_back(view);
  view.layouts.clear();
  view_ = std::move(view);
  advance();
}

void Member::on_outcome(const Outcome& outcome) {
  report_.seen = outcome.serial;
  const bool current = connected_ && outcome.ballot == view_->ballot();
  const bool voted = report_.vote && report_.vote->ballot == outcome.ballot;
  const bool rejected = current && !outcome.error.empty() && place()->taking_part;
  if (current) {
    view_->sequence += 1;
    view_->state = outcome.state;
    witness(outcome.state);
  }
  if (outcome.model && report_.operation && report_.operation->kind != OpKind::call) {
    finish(outcome);
  }
  if (report_.operation && (voted || rejected)) {
    if (report_.operation->kind == OpKind::round) report_.state = outcome.state;
    last_outcome_ = outcome;
    finish(outcome);
  }
  advance();
}

void Member::witness(const Lineage& state) {
  if (state.end != 0) {
    ended_ = state;
  } else if (outranks(state, ended_)) {
    ended_ = {};
  }
}

// The step at which the run has ended, if this island lacks the final model and nobody has it.
// To go on from less would make a second final model.
uint64_t Member::missed_end() const {
  if (!connected_ || !report_.operation) return 0;
  const bool own_history = view_->ended.history == report_.state.history;
  const Lineage& ended = ended_.end == 0 && own_history ? view_->ended : ended_;
  const bool missed = ended.end == report_.operation->total && outranks(ended, report_.state) &&
                      outranks(ended, view_->state);
  return missed ? ended.end : 0;
}

void Member::on_ping(const Ping& ping) {
  report_.seen = std::max(report_.seen, ping.serial);
  const Place* own = place();
  if (own != nullptr && !own->blocked.empty()) return;
  if (fetch_.target != 0 && report_.fetched == 0) {
    std::vector<std::string> donors;
    for (const Place& other : view_->places) {
      if (other.role == Role::active && !other.behind) donors.push_back(other.name);
    }
    notify("the run's state from " + list_of(donors));
  } else {
    notify(ping.waiting);
  }
}

void Member::on_discard(const Discard& discard) {
  report_.seen = discard.serial;
  report_.state.id = 0;
  report_.vote.reset();
}

void Member::on_disconnected(const std::string& waiting) {
  connected_ = false;
  report_.seen = 0;
  notify(waiting);
}

void Member::tick(Time now) {
  const Place* own = place();
  const uint64_t end = missed_end();
  const bool blocked = own == nullptr || !own->blocked.empty() || end != 0;
  if (!blocked || halted_) {
    blocked_since_.reset();
    return;
  }
  if (!blocked_since_) blocked_since_ = now;
  // A holder of the final model may yet be on its way from a coordinator that was lost.
  if (end != 0 && now - *blocked_since_ > Time(profile_.heartbeat_timeout_ms)) {
    return halt("the run has ended, at step " + std::to_string(end) +
                ", and no island that has its final model is left: take the model from an island "
                "that finished. To train again, use another ZEROBAND_RUN");
  }
  // Finding a new coordinator can take a few heartbeat timeouts, however short the round's is.
  const Time search = own == nullptr && view_ ? 4 * Time(profile_.heartbeat_timeout_ms) : Time(0);
  if (now - *blocked_since_ < Time(profile_.round_timeout_ms) + search) return;
  blocked_since_.reset();
  if (own != nullptr && own->role == Role::active && report_.state.id == view_->state.id &&
      adopted_ && !report_.vote) {
    // The others are alive, but their round is far off. Train rather than wait for it.
    report_.failed = running_.ballot;
    finish({.state = report_.state});
  } else {
    halt(gave_up_on(waiting_));
  }
}

Hello Member::hello() {
  needs_hello_ = false;
  return {.profile = profile_, .offer = offer_, .report = report(), .last_outcome = last_outcome_};
}

Report Member::report() const {
  Report report = report_;
  if (running_.alone) report.operation.reset();
  report.warm = report.warm && links_.settled;
  report.unreachable = links_.unreachable;
  report.accepts = links_.accepts;
  return report;
}

void Member::advance() {
  const Place* own = place();
  if (own == nullptr || !report_.operation || running_.alone || halted_) return;
  if (missed_end() != 0) return;
  Operation& operation = *report_.operation;
  const bool in_step = view_->state.id == 0 || view_->state.id == report_.state.id;
  if (operation.kind == OpKind::call) {
    if (!in_step || own->taking_part) start(*own, !in_step);
    return;
  }
  if (view_->state.id == 0 || own->layout != layout_) return;
  // The view may be older than this island's offer of the revised state, which must not be undone.
  if (!in_step && view_->state.revising) return;
  if ((!in_step && !catch_up(*own)) || own->role != Role::active) return;
  report_.state = view_->state;
  report_.live = report_.index_firm = true;
  report_.index = own->index;
  // After the end there is no next round to wait for.
  const bool is_final = adopted_ && operation.total != 0 && report_.state.end == operation.total;
  if (is_final || (operation.kind == OpKind::join && (!adopted_ || own->founder))) {
    finish({.state = report_.state});
    return;
  }
  // A newcomer goes through the next round with no steps, and is in step with the run from there.
  if (std::exchange(operation.kind, OpKind::round) == OpKind::join) operation.revises = false;
  if (own->taking_part) start(*own, false);
}

// True once the island has adopted the group's state.
bool Member::catch_up(const Place& place) {
  if (fetch_.target != view_->state.id) {
    fetch_ = {fetch_.serial + 1, view_->state.id, view_->state.round, report_.state.id};
    running_ = {};
    report_.vote.reset();
    report_.fetched = 0;
    directives_.emplace_back(fetch_);
  }
  if (report_.fetched != view_->state.id || place.role != Role::active) return false;
  directives_.emplace_back(Adopt{view_->state});
  adopted_ = true;
  fetch_.target = report_.fetched = 0;
  report_.warm = false;
  report_.operation->weight = report_.operation->steps = 0;
  return true;
}

void Member::start(const Place& place, bool alone) {
  const Id ballot = alone ? mix(profile_.id, last_ballot_) : view_->ballot();
  if (ballot == running_.ballot) return;
  if (ballot == last_ballot_) {
    report_.failed = ballot;  // The others' bytes for it have been consumed.
    return;
  }
  const double scale = report_.operation->kind == OpKind::round ? place.scale : 1;
  running_ = {ballot, view_->attempt, view_->sequence, scale == 0 ? 0 : report_.operation->weight,
              scale,  alone};
  last_ballot_ = ballot;
  fetch_.target = report_.fetched = 0;
  report_.warm = false;
  report_.vote.reset();
  directives_.emplace_back(running_);
}

void Member::finish(Outcome outcome) {
  report_.operation.reset();
  report_.vote.reset();
  running_ = {};
  adopted_ = report_.warm = false;
  fetch_.target = report_.fetched = 0;
  blocked_since_.reset();
  directives_.emplace_back(Finish{std::move(outcome)});
}

void Member::notify(const std::string& waiting) {
  if (waiting == waiting_) return;
  waiting_ = waiting;
  directives_.emplace_back(Notice{waiting});
}

}  // namespace zeroband
