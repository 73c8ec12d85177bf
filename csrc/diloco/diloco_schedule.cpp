#include "diloco/diloco_schedule.h"

#include <utility>

#include "diloco/plan.h"

namespace zeroband {

void DiLoCoSchedule::count_steps(uint64_t count, double seconds) {
  counts_.steps += count;
  displaced_.reset();
  if (!timed() || seconds <= 0) return;
  timed_seconds_ += seconds;
  timed_steps_ += 1;
}

StepAction DiLoCoSchedule::next(Occasion occasion) const {
  const bool after_step = occasion == Occasion::step;
  const uint64_t overlap = version_.plan.overlap;
  if (in_flight_) {
    const bool awaited = !overlapped_ || closes_ || occasion == Occasion::land ||
                         (after_step && steps_since_round() >= overlap);
    return awaited ? StepAction::finish : StepAction::none;
  }
  if (finished()) return StepAction::none;
  const bool displaced = displaced_ && displaced_->round == version_.round;
  if (displaced && displaced_->steps) return StepAction::begin_again;
  if (closes_ || closing_ > 0) return StepAction::begin_closing;
  if (steps_since_round() < counts_.gap) return StepAction::none;
  if (displaced) return StepAction::begin;
  if (!after_step) return StepAction::none;
  return overlap > 0 ? StepAction::begin_overlapped : StepAction::begin;
}

bool DiLoCoSchedule::writes_after_this_step() const {
  return steps_since_round() + 1 >= version_.plan.overlap + (in_flight_ ? 0 : counts_.gap);
}

Operation DiLoCoSchedule::begin(StepAction how, bool revises) {
  if (in_flight_) throw std::logic_error("a round is in flight already");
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
    closing_ = policy_.fragments;
    closes_ = false;
  }
  Operation operation = operation_for(*in_flight_);
  operation.revises = revises;
  operation.closing = closing_;
  if (displaced) operation.pace = displaced->pace;
  if (timed_steps_ > 0) operation.pace = timed_seconds_ / static_cast<double>(timed_steps_);
  timed_seconds_ = 0;
  timed_steps_ = 0;
  return operation;
}

Effect DiLoCoSchedule::finish(const Outcome& outcome, bool adopted) {
  const std::optional<RoundInFlight> round = land(outcome);
  overlapped_ = true;
  if (outcome.model) return Effect::conform;
  if (adopted) forget_steps();
  const Effect otherwise = adopted ? Effect::adopt : Effect::none;
  if (!round) return otherwise;
  const Contributor* own = outcome.find(island_);
  if (!timed()) {
    counts_.gap = version_.plan.gap;
  } else if (own != nullptr && own->pace > 0 && !version_.revising) {
    counts_.gap = steps_to_fill(version_.plan, own->pace);
  }
  if (version_.revising) {
    if (!adopted) counts_.sent_at.at(version_.plan.fragment) -= round->weight;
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
  version_ = outcome.state;
  joined_ = !version_.revising;
  if (starts_over) {
    in_flight_.reset();
    forget_steps();
    counts_.round_at = counts_.steps;
  }
  if (!timed() || starts_over || counts_.gap == 0) counts_.gap = version_.plan.gap;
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
    left = std::min(left.value_or(each.closing), each.closing - 1);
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

void DiLoCoSchedule::restart_count(uint64_t steps, bool at_end) {
  counts_.steps -= std::min(counts_.steps, steps);
  counts_.round_at = version_.step = 0;
  std::ranges::fill(counts_.sent_at, 0);
  if (displaced_) displaced_->steps.reset();
  if (at_end) return;
  closes_ = false;
  closing_ = 0;
}

}  // namespace zeroband
