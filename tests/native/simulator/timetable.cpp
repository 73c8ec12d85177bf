#include "timetable.h"

#include <cmath>
#include <utility>

#include "violation.h"

namespace zeroband::simulation {

Timetable::Timetable(const Policy& policy) : policy_(policy), unsent_(policy.fragments) {}

RoundPlan Timetable::fragments() const {
  return policy_.tuned ? plan_ : RoundPlan{static_cast<uint32_t>(round_ % policy_.fragments)};
}

// Fragment f is due once (f + 1) / fragments of the period has passed, rounded down.
uint64_t Timetable::gap() const {
  constexpr uint64_t kStepsToLearnThePace = 4;
  if (policy_.period_steps == 0) {
    return timed_gap_ != 0 ? timed_gap_ : std::max(kStepsToLearnThePace, policy_.overlap + 1);
  }
  const auto steps_by = [&](uint64_t round) {
    return round * policy_.period_steps / policy_.fragments;
  };
  return steps_by(round_ + 1) - steps_by(round_);
}

uint64_t Timetable::steps_in(double seconds, double pace) const {
  return std::max(policy_.overlap + 1, static_cast<uint64_t>(std::nearbyint(seconds / pace)));
}

void Timetable::on_step() {
  const uint64_t overlap =
      policy_.tuned ? std::max(plan_.overlap, plan_.most_overlap) : policy_.overlap;
  require(in_flight_ || since_round_ < (policy_.tuned ? plan_.gap : gap()), "a round began late");
  require(!in_flight_ || (overlapped_ && since_round_ < overlap), "a round landed late");
  require(!displaced_, "the round that a revision took the place of was never held");
  since_round_ += 1;
  for (uint64_t& steps : unsent_) steps += 1;
}

void Timetable::send(const Operation& operation) {
  in_flight_ = 0;
  for (uint32_t each = 0; each < unsent_.size(); ++each) {
    if (fragments().covers(each))
      in_flight_ = std::max(*in_flight_, std::exchange(unsent_[each], 0));
  }
  displaced_ = false;
  require(std::max(operation.weight, operation.undiscounted) == in_flight_,
          "a round's weight is not the steps behind its fragment");
  require((operation.weight == 0) == (in_flight_ == 0), "stale steps count for nothing");
}

void Timetable::give_back(uint64_t weight) {
  for (uint32_t each = 0; each < unsent_.size(); ++each) {
    if (fragments().covers(each)) unsent_[each] += weight;
  }
}

void Timetable::on_begin(const Operation& operation, bool overlapped, bool closing) {
  if (!policy_.tuned) {
    require(closing || since_round_ >= gap(), "a round began early");
    require(overlapped == (!closing && policy_.overlap > 0), "a round has the wrong overlap");
    require(operation.steps == since_round_, "a round counts the wrong steps as work");
  }
  send(operation);
  steps_in_flight_ = std::exchange(since_round_, 0);
  overlapped_ = overlapped;
}

void Timetable::on_begin_again(const Operation& operation, bool at_total) {
  require(displaced_, "a round was repeated without a revision");
  send(operation);
  overlapped_ = false;
  if (at_total) since_round_ = 0;
}

void Timetable::on_wait(bool closing) const {
  require(closing || !overlapped_ || plan_.most_overlap != 0 || since_round_ >= policy_.overlap,
          "a round landed early");
}

void Timetable::move_to(const StateVersion& state, bool may_displace) {
  displaced_ = (may_displace && state.revising) || (displaced_ && state.round == round_);
  round_ = state.round;
}

void Timetable::on_round(const Outcome& outcome, double pace) {
  const std::optional<uint64_t> weight =
      std::exchange(in_flight_, std::nullopt);  // None for a poll.
  if (outcome.state.revising) give_back(weight.value_or(0));
  move_to(outcome.state, weight.has_value());
  if (policy_.tuned || policy_.period_steps != 0 || pace == 0 || outcome.state.revising) return;
  // The slowest island takes a whole number of steps, and the others fill the same time.
  double slowest = 0;
  for (const Contributor& each : outcome.contributors) slowest = std::max(slowest, each.pace);
  const uint64_t fewest = steps_in(policy_.period_seconds / policy_.fragments, slowest);
  timed_gap_ = steps_in(static_cast<double>(fewest) * slowest, pace);
}

void Timetable::on_join(const Outcome& outcome, bool starts_over) {
  move_to(outcome.state, true);
  if (!starts_over) return;
  in_flight_.reset();
  since_round_ = timed_gap_ = 0;
}

void Timetable::take_back_round() {
  if (!in_flight_) return;
  give_back(*std::exchange(in_flight_, std::nullopt));
  since_round_ += steps_in_flight_;
}

void Timetable::keep_steps() { give_back(std::exchange(in_flight_.value(), 0)); }

void Timetable::on_probe() {
  in_flight_ = steps_in_flight_ = 0;
  overlapped_ = false;
}

void Timetable::start_gap() { since_round_ = 0; }

void Timetable::forget_steps() { std::ranges::fill(unsent_, 0); }

}  // namespace zeroband::simulation
