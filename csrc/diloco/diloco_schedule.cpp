#include "diloco/diloco_schedule.h"

#include <cmath>
#include <utility>

#include "diloco/plan.h"
#include "diloco/tuned_plan.h"

namespace zeroband {
namespace {

// An island keeps its own count until it is this far behind the run's. If islands of one speed took
// each other's whenever it was higher, the run's count would outrun them all.
constexpr int64_t kStepsOfSlack = 8;

}  // namespace

void DiLoCoSchedule::count_steps(uint64_t count, double seconds) {
  counts_.steps += count;
  displaced_.reset();
  if (seconds <= 0 || count == 0) return;
  if (policy_.tuned) pace_.add(seconds / static_cast<double>(count));
  if (!timed()) return;
  timed_seconds_ += seconds;
  timed_steps_ += 1;
}

void DiLoCoSchedule::sync() {
  sync_rounds_ = policy_.tuned ? 1 : policy_.fragments;
  synced_at_.reset();
}

bool DiLoCoSchedule::awaits_arrival() const {
  return in_flight_ && overlapped_ && !arrived_ && version_.plan.most_overlap != 0;
}

StepAction DiLoCoSchedule::next(Occasion occasion) const {
  const RoundPlan& plan = version_.plan;
  if (in_flight_) {
    const bool lands = arrived_ || steps_since_round() >= std::max(plan.overlap, plan.most_overlap);
    const bool awaited = !overlapped_ || closes_ || sync_rounds_ > 0 ||
                         occasion == Occasion::land || (occasion == Occasion::step && lands);
    return awaited ? StepAction::finish : StepAction::none;
  }
  const StepAction action = due(occasion);
  return action != StepAction::none && plan.probe != 0 ? StepAction::begin_probe : action;
}

StepAction DiLoCoSchedule::due(Occasion occasion) const {
  const bool displaced = displaced_ && displaced_->round == version_.round;
  if (displaced && displaced_->steps && (!finished() || sync_rounds_ > 0)) {
    return StepAction::begin_again;
  }
  if (!finished() && (closes_ || closing_ > 0)) return StepAction::begin_closing;
  if (sync_rounds_ > 0 || (stops() && !finished())) return StepAction::begin_sync;
  if (finished() || steps_since_round() < counts_.gap) return StepAction::none;
  if (displaced) return StepAction::begin;
  if (occasion != Occasion::step) return StepAction::none;
  return version_.plan.overlap > 0 ? StepAction::begin_overlapped : StepAction::begin;
}

bool DiLoCoSchedule::writes_after_this_step() const {
  return awaits_arrival() ||
         steps_since_round() + 1 >= version_.plan.overlap + (in_flight_ ? 0 : counts_.gap);
}

Operation DiLoCoSchedule::begin(StepAction how, bool revises) {
  if (in_flight_) throw std::logic_error("a round is in flight already");
  arrived_ = false;
  if (how == StepAction::begin_probe) {
    overlapped_ = false;
    Operation operation = operation_for(in_flight_.emplace());
    operation.closing = closes_ || closing_ > 0 ? 1 : 0;
    add_tuning(operation);
    return operation;
  }
  const uint64_t round_at = counts_.round_at;
  const std::optional<Displaced> displaced = std::exchange(displaced_, std::nullopt);
  in_flight_ = send_fragment();
  overlapped_ = how == StepAction::begin_overlapped;
  if (how == StepAction::begin_again) {
    // It keeps the displaced round's place, so steps that overlapped that count towards the next.
    // At the end the next may have no weight, and would count nothing, so they count now.
    const uint64_t later = closes_ ? in_flight_->steps : 0;
    counts_.round_at = round_at + later;
    in_flight_->steps = in_flight_->weight == 0 ? 0 : displaced.value().steps.value() + later;
  } else if (how == StepAction::begin_closing && closing_ == 0) {
    closing_ = policy_.tuned ? 1 : policy_.fragments;
    closes_ = false;
  }
  Operation operation = operation_for(*in_flight_);
  operation.revises = revises;
  operation.closing = closing_;
  if (displaced) operation.pace = displaced->pace;
  if (timed_steps_ > 0) operation.pace = timed_seconds_ / static_cast<double>(timed_steps_);
  timed_seconds_ = 0;
  timed_steps_ = 0;
  if (policy_.tuned) add_tuning(operation);
  return operation;
}

void DiLoCoSchedule::add_tuning(Operation& operation) {
  operation.pace = pace_.seconds();
  operation.host_seconds = std::exchange(host_seconds_, 0);
  operation.position = global_step() - steps_since_round();
  // Taking the run's count may have carried it past the end.
  if (version_.step <= total() && total() != 0) {
    operation.position = std::min(operation.position, total());
  }
  operation.own_steps = counts_.steps;
  operation.joined_at = joined_at_;
  operation.syncs = sync_rounds_ > 0 || stops();
  operation.synced_at = sync_rounds_ > 0 && !stops() ? synced_at_ : std::nullopt;
  operation.in_lockstep = in_lockstep_;
  if (operation.weight == 0) return;
  operation.steps += uncounted_;
  if (counts_.steps - operation.weight >= stale_until_) return;
  // The others have made much of the same progress meanwhile, so more steps are no more news.
  const auto steps = static_cast<double>(std::min(operation.weight, version_.tuning.choice.period));
  operation.undiscounted = operation.weight;
  operation.weight =
      static_cast<uint64_t>(std::max(std::round(steps / (1 + missed_periods_)), 1.0));
}

Effect DiLoCoSchedule::finish(const Outcome& outcome, bool adopted) {
  const bool holds_round = in_flight_.has_value();
  if (holds_round && outcome.ballot == 0 && !adopted && !outcome.model) {  // The plan has changed.
    take_back_round();
    take_version(outcome.state);
    counts_.gap = std::min(steps_since_round(), version_.plan.gap);
    return Effect::none;
  }
  const bool rebases = adopted && outcome.keeps_steps && holds_round;
  if (rebases) keep_steps(outcome);
  const uint64_t position = global_step() - steps_since_round();
  const std::vector<uint64_t> sent_at = counts_.sent_at;
  const Effect effect = end_round(outcome, adopted);
  if (rebases) counts_.sent_at = sent_at;
  if (adopted && !holds_round) ahead_ = 0;
  if (outcome.model || !holds_round) return effect;
  if (policy_.tuned) follow_the_run(outcome, position, adopted);
  if (sync_rounds_ > 0 && !version_.revising) {
    const bool more = policy_.tuned && outcome.ballot != 0 && !outcome.complete;
    sync_rounds_ -= more ? 0 : 1;
    if (more && !synced_at_) synced_at_ = version_.step;
  }
  return rebases ? Effect::rebase : effect;
}

// The round that it had begun was of an earlier state, and has sent nothing.
void DiLoCoSchedule::keep_steps(const Outcome& outcome) {
  take_back_round();
  const uint64_t steps = steps_since_round();
  uncounted_ += steps;
  ahead_ += static_cast<int64_t>(steps);
  counts_.round_at = stale_until_ = counts_.steps;
  in_flight_.emplace();
  const uint64_t missed = outcome.state.step - std::min(outcome.state.step, version_.step);
  missed_periods_ = static_cast<double>(missed) /
                    static_cast<double>(std::max<uint64_t>(outcome.state.tuning.choice.period, 1));
}

// `position` is the step of the run at which this island began the round.
void DiLoCoSchedule::follow_the_run(const Outcome& outcome, uint64_t position, bool was_away) {
  if (!was_away && (outcome.is_probe() || version_.revising)) return;
  const auto ahead = static_cast<int64_t>(position - version_.step);
  ahead_ = ahead < -kStepsOfSlack || (was_away && !outcome.keeps_steps) ? 0 : ahead;
  const Contributor* own = outcome.find(island_);
  if (own != nullptr && own->weight > 0) uncounted_ = 0;
  if (own != nullptr && is_waited_for(outcome, own->joined_at + own->own_steps)) {
    const uint64_t script_step = std::max(own->joined_at + own->own_steps, version_.step);
    ahead_ = std::min(ahead_, static_cast<int64_t>(script_step - version_.step));
  }
  counts_.gap = gap_after(outcome, island_);
  if (!was_away) return;
  counts_.round_at = counts_.steps;
  counts_.gap = gap_after_catching_up(outcome, island_);
}

Effect DiLoCoSchedule::end_round(const Outcome& outcome, bool adopted) {
  const std::optional<RoundInFlight> round = land(outcome);
  overlapped_ = true;
  if (outcome.model) return Effect::conform;
  if (adopted) forget_steps();
  const Effect otherwise = adopted ? Effect::adopt : Effect::none;
  if (!round || outcome.is_probe()) return otherwise;
  const Contributor* own = outcome.find(island_);
  if (!timed()) {
    counts_.gap = version_.plan.gap;
  } else if (own != nullptr && own->pace > 0 && !version_.revising) {
    counts_.gap = steps_to_fill(version_.plan, own->pace);
  }
  if (version_.revising) {
    for (uint32_t each = 0; !adopted && each < round->span; ++each) {
      counts_.sent_at.at(round->fragment + each) -= round->weight;
    }
    displaced_ = {version_.round, round->steps, own == nullptr ? 0 : own->pace};
    return otherwise;
  }
  follow_closing(outcome);
  if (adopted) return Effect::adopt;
  if (own != nullptr && own->scale == 0) {
    forget_steps();
    return Effect::discard;
  }
  return outcome.has_weight() ? Effect::apply : Effect::none;
}

Effect DiLoCoSchedule::on_join(const Outcome& outcome, bool adopted, bool keeps_steps) {
  const bool same_round = keeps_steps && outcome.state.round == version_.round;
  const bool starts_over = adopted && !same_round;
  take_version(outcome.state);
  joined_ = !version_.revising;
  if (starts_over) {
    in_flight_.reset();
    forget_steps();
    counts_.round_at = counts_.steps;
    ahead_ = 0;
    joined_at_ = version_.step - std::min(version_.step, counts_.steps);
  }
  if (!timed() || starts_over || counts_.gap == 0) counts_.gap = version_.plan.gap;
  if (policy_.tuned && starts_over && outcome.ballot != 0)
    counts_.gap = gap_after_catching_up(outcome, island_);
  if (!version_.revising) {
    follow_closing(outcome);
  } else if (!displaced_ || displaced_->round != version_.round) {
    displaced_ = {version_.round, 0};
  }
  if (adopted) return starts_over ? Effect::adopt : Effect::merge;
  return in_flight_ ? Effect::resend : Effect::none;
}

// Once any island with the same total closes the run, all of them do.
void DiLoCoSchedule::follow_closing(const Outcome& outcome) {
  std::optional<uint32_t> left;
  for (const Contributor& each : outcome.contributors) {
    if (each.closing == 0 || each.total != total()) continue;
    // A tuned run closes with one round of the whole model, which it repeats until all are in it.
    const uint32_t more = policy_.tuned && version_.end != total() ? 1 : each.closing - 1;
    left = std::min(left.value_or(each.closing), more);
  }
  closing_ = left.value_or(closing_);
}

bool DiLoCoSchedule::take_end() {
  if (!Schedule::take_end()) return false;
  closes_ = false;
  closing_ = 0;
  displaced_.reset();
  forget_steps();  // Any that overlapped the last round are dropped.
  return true;
}

void DiLoCoSchedule::abandon() {
  Schedule::abandon();
  sync_rounds_ = 0;
}

// A sync() or the end that is under way needs a round for each of the new fragments.
void DiLoCoSchedule::use_fragments_of(const Policy& policy) {
  const bool changes = policy.fragments != policy_.fragments;
  Schedule::use_fragments_of(policy);
  if (!changes || policy_.tuned) return;
  for (uint32_t* rounds : {&sync_rounds_, &closing_, &version_.stop_rounds}) {
    if (*rounds > 0) *rounds = policy_.fragments;
  }
}

void DiLoCoSchedule::restart_count(uint64_t steps, bool at_end) {
  counts_.steps -= std::min(counts_.steps, steps);
  counts_.round_at = version_.step = stale_until_ = 0;
  ahead_ = 0;
  std::ranges::fill(counts_.sent_at, 0);
  if (displaced_) displaced_->steps.reset();
  if (at_end) return;
  closes_ = false;
  closing_ = 0;
}

}  // namespace zeroband
