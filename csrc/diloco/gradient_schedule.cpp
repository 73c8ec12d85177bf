#include "diloco/gradient_schedule.h"

#include <utility>

namespace zeroband {
namespace {

constexpr uint64_t kRoundsPerComparison = 32;

}  // namespace

void GradientSchedule::open_turn(bool opens_step, bool overflowed) {
  opens_step_ = opens_step;
  stale_ = overflowed;
  counted_ = sent_ = landed_ = false;
}

StepAction GradientSchedule::next() const {
  if (!joined_) return StepAction::join;
  // In ddp a round is in flight at the start of a turn only if an interrupt cut its wait short.
  if (in_flight_) return sent_ && delayed() ? StepAction::none : StepAction::finish;
  if (delayed()) return StepAction::begin_overlapped;
  return landed_ ? StepAction::none : StepAction::begin;
}

bool GradientSchedule::count_step() {
  if (!opens_step_ || std::exchange(counted_, true)) return false;
  counts_.steps += 1;
  return true;
}

bool GradientSchedule::compares_weights() const {
  return version_.round % kRoundsPerComparison == 1;
}

Operation GradientSchedule::begin(bool at_end, bool revises) {
  if (in_flight_) throw std::logic_error("a round is in flight already");
  in_flight_ = {stale_ ? 0U : 1U, !stale_ && opens_step_ ? 1U : 0U};
  sent_ = true;
  Operation operation = operation_for(*in_flight_);
  operation.revises = revises;
  operation.closing = at_end ? 1 : 0;
  return operation;
}

Effect GradientSchedule::finish(const Outcome& outcome, bool adopted) {
  land(outcome);
  if (outcome.model) return Effect::conform;
  landed_ = true;
  stale_ = stale_ || adopted;
  if (adopted) return Effect::adopt;
  return outcome.has_weight() ? Effect::apply : Effect::none;
}

void GradientSchedule::abandon() {
  in_flight_.reset();
  version_.revising = false;
  send_fragment();
}

// A newcomer to a live run has been through a round, and applies its mean with the rest.
Effect GradientSchedule::on_join(const Outcome& outcome, bool adopted, bool /*keeps_steps*/) {
  take_version(outcome.state);
  joined_ = !version_.revising;
  sent_ = false;
  landed_ = adopted && outcome.ballot != 0;
  if (!adopted) return in_flight_ ? Effect::resend : Effect::none;
  stale_ = true;
  in_flight_.reset();
  return Effect::adopt;
}

}  // namespace zeroband
