#include "membership/island_protocol.h"

#include "base/text.h"

namespace zeroband {
namespace {

// Another island can lack two commits that it has voted on: a concurrent call and its round.
constexpr size_t kOutcomesInHello = 4;
// Finding a new coordinator can take this many heartbeat timeouts, however short the round's is.
constexpr int kTimeoutsPerSearch = 4;

bool is_for(const std::optional<Vote>& vote, Id ballot) { return vote && vote->ballot == ballot; }

}  // namespace

IslandProtocol::IslandProtocol(Profile profile, int32_t index_wish) : profile_(std::move(profile)) {
  report_.index = index_wish;
}

const IslandView* IslandProtocol::own_view() const {
  return connected_ ? view_->find(profile_.id) : nullptr;
}

bool IslandProtocol::is_running(Id ballot) const {
  return ballot != 0 && (ballot == running_.ballot || ballot == call_ballot_);
}

void IslandProtocol::claim_index(int32_t index) {
  if (report_.live) return;
  report_.index = index;
  report_.index_firm = true;
}

void IslandProtocol::offer(Offer offer, StateVersion state) {
  state.model = identify(offer.model);
  if (state.history == 0) state.first = profile_.name;
  // A revision brings tensors that were each island's own, and loaded ones must win there too.
  if (state.history == 0 || state.revision > report_.state.revision) state.loaded = offer.loaded;
  next_offer_ = {std::move(offer), std::move(state)};
}

void IslandProtocol::submit(Operation operation) {
  Queued& queued = queue_.emplace_back(Queued{.operation = std::move(operation)});
  if (queued.operation.kind == OpKind::join) queued.offered.swap(next_offer_);
  advance();
}

void IslandProtocol::submit_failure(Reason error) {
  queue_.push_back({.error = std::move(error)});
  advance();
}

void IslandProtocol::on_done(const Vote& vote) {
  if (!is_running(vote.ballot)) return;
  if (vote.ballot == call_ballot_) {
    report_.call->vote = vote;
  } else if (running_.alone) {
    const Contributor self{profile_.id, profile_.name,
                           static_cast<uint32_t>(profile_.addresses.size()), running_.weight};
    finish({.ballot = vote.ballot, .state = report_.state, .contributors = {self}});
    advance();
  } else {
    report_.vote = vote;
    if (!connected_) doubt_vote();
    if (report_.operation->kind == OpKind::round) report_.metrics.norm = vote.norm;
  }
}

// The commit of a vote comes before any later view, so only a lost connection can hide one. Steps
// that may have been counted must not count again.
void IslandProtocol::doubt_vote() {
  if (report_.vote && running_.weight != 0 && !report_.adopted) may_keep_steps_ = false;
}

void IslandProtocol::on_failed(Id ballot) {
  if (!is_running(ballot)) return;
  if (ballot == call_ballot_) {
    report_.call->failed = ballot;
  } else if (running_.alone) {
    running_ = {};
    advance();
  } else {
    report_.failed = ballot;
  }
}

void IslandProtocol::on_fetched(uint64_t serial, bool kept_up, bool complete) {
  if (serial != fetch_.serial || fetch_.target == 0) return;
  if (kept_up) report_.kept_up = fetch_.target;
  report_.fetched = complete ? fetch_.target : 0;
  advance();
}

void IslandProtocol::on_metrics(Metrics metrics) {
  metrics.norm = report_.metrics.norm;
  report_.metrics = std::move(metrics);
}

void IslandProtocol::halt(const Reason& reason) {
  if (!std::exchange(halted_, true)) directives_.emplace_back(Halt{reason});
}

void IslandProtocol::set_withdrawn(bool withdrawn) {
  withdrawn_ = withdrawn;
  advance();
}

void IslandProtocol::on_view(View view) {
  const IslandView* own = view.find(profile_.id);
  if (own == nullptr) return;
  report_.seen = view.serial;
  report_.attempt = std::max(report_.attempt, view.attempt);
  report_.active = own->role == Role::active;
  report_.seniority = own->seniority;
  report_.next_index = std::max(report_.next_index, view.next_index);
  // Until training starts, keep asking for a checkpoint's index: an island that was given it only
  // as a wish has to give it up.
  if (!report_.index_firm || report_.live) report_.index = own->index;
  if (own->blocked || !connected_) notify(own->blocked);
  connected_ = true;
  note_state(view.state);
  directives_.emplace_back(view);
  note_orders(view);
  if (!view.layouts.empty())
    view_layouts_ = std::make_shared<std::vector<Layout>>(std::exchange(view.layouts, {}));
  if (own->layout != 0 && own->layout == layout_) layouts_ = view_layouts_;
  view_ = std::move(view);
  advance();
}

// An outcome either is of the view's ballot, or repeats a commit that this island voted on under
// an earlier connection, or corrects its model.
void IslandProtocol::on_outcome(const Outcome& outcome) {
  report_.seen = outcome.serial;
  const bool current = connected_ && outcome.ballot == view_->ballot();
  // Calls that disagree fail without any vote.
  const bool rejected = current && outcome.error && own_view()->taking_part;
  if (current) {
    view_->count_commit(outcome.state);
    note_state(outcome.state);
  } else if (connected_ && outcome.ballot == view_->concurrent_ballot()) {
    view_->turn += 1;
  }
  if (report_.call && is_for(report_.call->vote, outcome.ballot)) {
    remember(outcome);
    finish_concurrent_call(outcome);
  } else if (report_.operation && outcome.model && report_.operation->kind != OpKind::call) {
    finish(outcome);
  } else if (report_.operation && (is_for(report_.vote, outcome.ballot) || rejected)) {
    if (report_.operation->kind == OpKind::round) report_.state = outcome.state;
    remember(outcome);
    finish(outcome);
  }
  advance();
}

void IslandProtocol::remember(const Outcome& outcome) {
  if (outcomes_.size() == kOutcomesInHello) outcomes_.erase(outcomes_.begin());
  outcomes_.push_back(outcome);
}

// A standalone coordinator still has a stop when the run is started again, with a new epoch.
void IslandProtocol::note_orders(const View& view) {
  for (const Order& order : view.orders) merge_order(orders_, order);
  report_.orders = digest_of(orders_);
  const Order* stop = latest_order(orders_, OrderKind::stop);
  if (stop != nullptr && stop->standing == Standing::completed &&
      (stop->scope == view.state.epoch || stop->scope == report_.state.epoch)) {
    halt({stop->by + " has stopped the run", Cause::stopped});
  }
}

void IslandProtocol::note_state(const StateVersion& state) {
  report_.hear_of(state);
  if (state.end != 0) {
    ended_ = state;
  } else if (outranks(state, ended_)) {
    ended_ = {};
  }
}

// The step at which the run has ended, if this island lacks the final model and nobody has it.
// To go on from less would make a second final model.
uint64_t IslandProtocol::missed_end() const {
  if (!connected_ || !report_.operation) return 0;
  const bool own_history = view_->ended.history == report_.state.history;
  const StateVersion& ended = ended_.end == 0 && own_history ? view_->ended : ended_;
  const bool missed = ended.end == report_.operation->total && outranks(ended, report_.state) &&
                      outranks(ended, view_->state);
  return missed ? ended.end : 0;
}

void IslandProtocol::on_ping(const Ping& ping) {
  report_.seen = std::max(report_.seen, ping.serial);
  const IslandView* own = own_view();
  const bool progresses = std::exchange(progress_, ping.progress) != ping.progress;
  if (own != nullptr && own->patient && progresses && missed_end() == 0) blocked_since_.reset();
  if (own != nullptr && own->blocked) return;
  if (fetch_.target != 0 && report_.fetched == 0) {
    std::vector<std::string> donors;
    for (const IslandView& other : view_->islands) {
      if (other.can_donate()) donors.push_back(other.name);
    }
    notify({"the run's state" + (donors.empty() ? "" : " from " + list_of(donors))});
  } else {
    notify({ping.waiting});
  }
}

void IslandProtocol::on_discard(const Discard& discard) {
  report_.seen = discard.serial;
  report_.state.id = 0;
  may_keep_steps_ = false;
  note_state(report_.state);
  report_.vote.reset();
}

void IslandProtocol::on_disconnected(const std::string& waiting) {
  connected_ = false;
  doubt_vote();
  report_.seen = 0;
  notify({waiting});
}

void IslandProtocol::tick(Time now) {
  const IslandView* own = own_view();
  const uint64_t end = missed_end();
  if ((own != nullptr && !own->blocked && end == 0) || halted_) {
    blocked_since_.reset();
    missing_state_ = {};
    return;
  }
  if (!blocked_since_) blocked_since_ = now;
  const Time waited = now - *blocked_since_;
  const Time heartbeat_timeout(profile_.heartbeat_timeout_ms);
  // A holder of the final model may yet be on its way from a coordinator that was lost.
  if (end != 0 && waited > heartbeat_timeout) {
    return halt({"the run has ended, at step " + std::to_string(end) +
                     ", and no island that has its final model is left: take the model from an "
                     "island that finished. To train again, use another ZEROBAND_RUN",
                 Cause::run_ended});
  }
  const Time search = own == nullptr && view_ ? kTimeoutsPerSearch * heartbeat_timeout : Time(0);
  if (waited < Time(profile_.round_timeout_ms) + search) return;
  blocked_since_.reset();
  if (!may_skip_round()) {
    Reason reason = gave_up_on(waiting_);
    if (missing_state_ && waiting_.cause != Cause::state_lost) {
      reason.text += ". Before that it waited for " + missing_state_.text;
      reason.cause = Cause::state_lost;
    }
    return halt(reason);
  }
  report_.failed = running_.ballot;
  finish({.state = report_.state});
  advance();
}

// A newcomer has adopted the state and waits for others who have stopped taking steps. It can
// train meanwhile, unless it has cast a vote that may yet be committed.
bool IslandProtocol::may_skip_round() const {
  const IslandView* own = own_view();
  return own != nullptr && own->role == Role::active && report_.state.id == view_->state.id &&
         report_.adopted && !report_.vote &&
         !(report_.call && is_for(report_.call->vote, view_->concurrent_ballot()));
}

Hello IslandProtocol::take_hello() {
  needs_hello_ = false;
  return {.profile = profile_,
          .offer = offer_,
          .report = report(),
          .outcomes = outcomes_,
          .layouts = fetch_.target != 0 && layouts_ ? *layouts_ : std::vector<Layout>(),
          .orders = orders_};
}

Report IslandProtocol::report() const {
  Report report = report_;
  if (running_.alone) report.operation.reset();
  report.ready = report.fetched != 0 && links_.settled;
  report.backlogged = links_.backlogged;
  report.routes = links_.routes;
  report.unreachable = links_.unreachable;
  report.accepts = links_.accepts;
  return report;
}

// Does all that can be done now. An operation that finishes at once makes way for the next.
void IslandProtocol::advance() {
  if (halted_) return;
  do {
    if (!report_.operation && !queue_.empty()) take_next_operation();
    if (report_.operation) advance_operation();
  } while (!report_.operation && !queue_.empty());
  advance_concurrent_call();
}

void IslandProtocol::take_next_operation() {
  Queued next = std::move(queue_.front());
  queue_.pop_front();
  if (next.error) {
    directives_.emplace_back(Finish{{.error = std::move(next.error)}});
    return;
  }
  if (next.offered) {
    offer_ = std::move(next.offered->offer);
    layout_ = identify(offer_->model, offer_->layout);
    report_.state = std::move(next.offered->state);
    layouts_.reset();
    needs_hello_ = true;
    // A damaged checkpoint is no state to offer, but shows that there has been one.
    if (report_.state.id == 0) note_state(report_.state);
  }
  if (next.operation.kind != OpKind::call) missed_calls_ = 0;
  submitted_as_round_ = next.operation.kind == OpKind::round;
  may_keep_steps_ = submitted_as_round_ && offer_ && offer_->policy.tuned &&
                    !report_.state.tuning.pinned && report_.state.id != 0;
  operations_taken_ += 1;
  report_.wants_in = true;
  report_.operation = std::move(next.operation);
}

void IslandProtocol::advance_withdrawn() {
  if (report_.operation->kind == OpKind::call) {
    if (!running_.alone) start(1, true);
  } else if (report_.adopted) {
    finish({.state = report_.state});
  } else {
    finish({.error = {"this island was sent SIGTERM", Cause::terminated}});
  }
}

void IslandProtocol::advance_operation() {
  if (withdrawn_) return advance_withdrawn();
  const IslandView* own = own_view();
  if (own == nullptr || running_.alone || missed_end() != 0) return;
  Operation& operation = *report_.operation;
  const bool in_step = view_->state.id == 0 || view_->state.id == report_.state.id;
  if (operation.kind == OpKind::call) {
    // If the run is at another round, the others made this call long ago.
    const bool alone = !in_step || (missed_calls_ > 0 && !operation.yields);
    if (alone || own->taking_part) start(1, alone);
    return;
  }
  // Wait until the coordinator has chosen a state and has taken this island's offer.
  if (view_->state.id == 0 || own->layout != layout_) return;
  // The view may be older than this island's offer of the revised state, which must not be undone.
  if (!in_step && view_->state.revising) return;
  if ((!in_step && !catch_up(*own)) || own->role != Role::active) return;
  const bool replanned = is_for_another_plan();
  report_.state = view_->state;
  report_.heard = {};
  report_.live = report_.index_firm = true;
  report_.index = own->index;
  // A founder, or an island that had the state already, can start to train. After the end there is
  // no next round to wait for.
  const bool is_final =
      report_.adopted && operation.total != 0 && report_.state.end == operation.total;
  if (is_final || replanned ||
      (operation.kind == OpKind::join && (!report_.adopted || own->founder))) {
    finish({.state = report_.state});
    return;
  }
  // A newcomer goes through the next round with no steps, and is in step with the run from there.
  if (std::exchange(operation.kind, OpKind::round) == OpKind::join) operation.revises = false;
  if (own->taking_part) start(own->scale, false);
}

// A checkpoint has the state of a tuned run but not its plan, so a new coordinator may choose this
// island's own state with another plan. The round that it has staged must then be begun afresh.
bool IslandProtocol::is_for_another_plan() const {
  const auto values_of = [](const RoundPlan& plan) {
    return std::tuple(plan.fragment, plan.span, plan.probe);
  };
  return submitted_as_round_ && !report_.adopted && offer_->policy.tuned &&
         values_of(report_.state.plan) != values_of(view_->state.plan);
}

// True once the island has adopted the run's state.
bool IslandProtocol::catch_up(const IslandView& own) {
  // A snapshot is of no use unless the run waits for it.
  if (offer_->pause_for_joins && own.role != Role::active && fetch_.target == 0) return false;
  // A download that is whole can be adopted under any tiling.
  const bool retiled = fetch_layouts_ != view_->layout_ids && report_.fetched != view_->state.id;
  if (fetch_.target != view_->state.id || retiled) {
    fetch_layouts_ = view_->layout_ids;
    fetch_ = {fetch_.serial + 1,
              view_->state.id,
              view_->state.round,
              report_.state.id,
              view_->state.plan.codec_down,
              offer_->policy.tuned ? view_->state.tuning.choice.rounds : offer_->policy.fragments};
    drop_tries();
    report_.fetched = 0;
    directives_.emplace_back(fetch_);
  }
  if (report_.fetched != view_->state.id || own.role != Role::active) return false;
  directives_.emplace_back(Adopt{view_->state});
  report_.adopted = true;
  may_keep_steps_ = may_keep_steps_ && view_->state.epoch == report_.state.epoch;
  forget_download();
  report_.operation->weight = report_.operation->steps = 0;
  return true;
}

void IslandProtocol::start(double scale, bool alone) {
  const Id ballot = alone ? mix(profile_.id, last_ballot_) : view_->ballot();
  if (ballot == running_.ballot) return;
  if (ballot == last_ballot_) {
    // An earlier try has consumed what the others sent under this ballot, so ask for a new one.
    report_.failed = ballot;
    return;
  }
  drop_tries();
  forget_download();
  running_ = {.ballot = ballot,
              .position = {view_->attempt, view_->sequence, 0},
              .weight = scale == 0 ? 0 : report_.operation->weight,
              .scale = scale,
              .plan = view_->state.plan,
              .alone = alone};
  last_ballot_ = ballot;
  directives_.emplace_back(running_);
}

void IslandProtocol::finish(Outcome outcome) {
  outcome.keeps_steps = report_.adopted && may_keep_steps_;
  const uint32_t made = std::exchange(report_.calls_beside, 0);
  if (report_.operation->kind != OpKind::call) {
    missed_calls_ = outcome.calls_beside - std::min(outcome.calls_beside, made);
  } else if (missed_calls_ > 0 && !report_.operation->yields) {
    missed_calls_ -= 1;
  }
  report_.operation.reset();
  drop_tries();
  forget_download();
  report_.adopted = false;
  blocked_since_.reset();
  directives_.emplace_back(Finish{std::move(outcome)});
}

void IslandProtocol::advance_concurrent_call() {
  if (!connected_ || !submitted_as_round_ || running_.ballot != view_->ballot()) return;
  if (queue_.empty() || queue_.front().operation.kind != OpKind::call) return;
  if (call_ballot_ == view_->concurrent_ballot()) return;
  call_ballot_ = view_->concurrent_ballot();
  report_.call = {.operation = queue_.front().operation};
  directives_.emplace_back(Start{.ballot = call_ballot_,
                                 .position = {view_->attempt, view_->sequence, view_->turn + 1},
                                 .weight = report_.call->operation.weight,
                                 .plan = view_->state.plan});
}

void IslandProtocol::finish_concurrent_call(const Outcome& outcome) {
  if (!report_.call->operation.yields) report_.calls_beside += 1;
  queue_.pop_front();
  report_.call.reset();
  call_ballot_ = 0;
  directives_.emplace_back(Finish{.outcome = outcome, .concurrent = true});
}

// The ranks drop their results at the next Start, Fetch or Finish, so the votes on them go too.
void IslandProtocol::drop_tries() {
  running_ = {};
  call_ballot_ = 0;
  report_.vote.reset();
  report_.call.reset();
}

void IslandProtocol::forget_download() { fetch_.target = report_.fetched = report_.kept_up = 0; }

void IslandProtocol::notify(const Reason& waiting) {
  if (waiting.cause == Cause::state_lost) missing_state_ = waiting;
  if (std::exchange(waiting_, waiting).text != waiting.text) {
    directives_.emplace_back(Notice{waiting.text});
  }
}

}  // namespace zeroband
