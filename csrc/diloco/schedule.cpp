#include "diloco/schedule.h"

#include <utility>

#include "diloco/plan.h"
#include "diloco/tuned_plan.h"

namespace zeroband {
namespace {

// A gradient mode counts a round as sent only after the turn, so it may have less to take back.
void take_back(const RoundInFlight& round, StepCounts& counts) {
  for (uint32_t each = 0; each < round.span; ++each) {
    uint64_t& sent_at = counts.sent_at.at(round.fragment + each);
    sent_at -= std::min(sent_at, round.weight);
  }
  counts.round_at -= std::min(counts.round_at, round.steps);
}

}  // namespace

Schedule::Schedule(const Policy& policy, Id island, std::string name)
    : policy_(policy),
      island_(island),
      name_(std::move(name)),
      version_{.first = name_},
      own_policy_(policy) {
  if (policy_.fragments == 0) throw std::invalid_argument("a policy needs at least one fragment");
  restore(std::nullopt);
}

uint64_t Schedule::global_step() const {
  if (finished_) return std::max(version_.step, total_);
  return version_.step + in_flight_.value_or(RoundInFlight()).steps + counts_.steps -
         counts_.round_at + static_cast<uint64_t>(ahead_);
}

uint64_t Schedule::unshared_steps() const {
  uint64_t oldest = std::ranges::min(counts_.sent_at);
  if (in_flight_) {
    oldest = std::min(oldest, counts_.sent_at.at(in_flight_->fragment) - in_flight_->weight);
  }
  return counts_.steps - oldest;
}

bool Schedule::take_end() {
  if (finished_ || version_.end == 0 || version_.end != total_) return false;
  finished_ = true;
  return true;
}

Operation Schedule::join(bool next_model) const {
  return {.kind = OpKind::join, .revises = next_model, .total = total_};
}

Operation Schedule::resend() const { return operation_for(in_flight_.value()); }

Operation Schedule::poll() const {
  return {.kind = OpKind::round, .revises = true, .total = total_};
}

Operation Schedule::operation_for(const RoundInFlight& round) const {
  return {.kind = OpKind::round, .weight = round.weight, .steps = round.steps, .total = total_};
}

RoundInFlight Schedule::send_fragment() {
  const RoundPlan& plan = version_.plan;
  RoundInFlight round{0, counts_.steps - counts_.round_at, plan.fragment, plan.span};
  for (uint32_t each = 0; each < plan.span; ++each) {
    uint64_t& sent_at = counts_.sent_at.at(plan.fragment + each);
    round.weight = std::max(round.weight, counts_.steps - std::exchange(sent_at, counts_.steps));
  }
  counts_.round_at = counts_.steps;
  return round;
}

void Schedule::take_version(const StateVersion& version) {
  version_ = version;
  policy_ = amended(own_policy_, version_.amendment);
}

std::optional<RoundInFlight> Schedule::land(const Outcome& outcome) {
  joined_ = joined_ && !outcome.model && !outcome.state.revising;
  if (!outcome.model) take_version(outcome.state);
  if (const Contributor* own = outcome.find(island_); own != nullptr && !version_.revising) {
    bad_rounds_ = own->scale == 0 ? bad_rounds_ + 1 : 0;
  }
  return std::exchange(in_flight_, std::nullopt);
}

SavedSchedule Schedule::save() const {
  if (!policy_.tuned || !in_flight_) return {version_, counts_, in_flight_};
  SavedSchedule saved{version_, counts_};
  take_back(*in_flight_, saved.counts);
  return saved;
}

void Schedule::start_plan() {
  version_.plan = plan_for(policy_, version_.round);
  if (policy_.tuned) start_tuning(policy_, version_);
}

void Schedule::restore(const std::optional<SavedSchedule>& saved) {
  const auto& [version, counts, in_flight] = saved.value_or(SavedSchedule());
  if (saved && counts.sent_at.empty()) throw std::invalid_argument("a checkpoint has no fragments");
  version_.id = version.id;
  version_.history = version.history;
  version_.round = version.round;
  version_.work = version.work;
  version_.step = version.step;
  version_.islands = version.islands;
  version_.peak = version.peak;
  version_.loaded = version.loaded;
  // The settings of this launch overrule the saved plan, apart from the pace that it has measured.
  version_.tuning.pinned = policy_.tuned && version.tuning.pinned;
  start_plan();
  if (policy_.period_steps == 0 && !policy_.tuned) version_.plan.seconds = version.plan.seconds;
  counts_ = counts;
  in_flight_ = in_flight;
  if (in_flight_)
    in_flight_->fragment = static_cast<uint32_t>(version.round % counts.sent_at.size());
  ahead_ = 0;
  joined_ = false;
  const bool same_fragments = counts_.sent_at.size() == policy_.fragments;
  if (!same_fragments || policy_.overlap == 0 || policy_.tuned) take_back_round();
  if (!same_fragments) {
    counts_.sent_at.assign(policy_.fragments, saved ? std::ranges::min(counts_.sent_at) : 0);
  }
}

void Schedule::take_back_round() {
  if (in_flight_) take_back(*in_flight_, counts_);
  in_flight_.reset();
}

void Schedule::abandon() {
  take_back_round();
  version_.revising = false;
}

void Schedule::set_state_id(Id id) {
  version_.id = id;
  joined_ = false;
}

void Schedule::revise(bool had_steps, bool loaded) {
  version_.revision += 1 + (had_steps ? 1 : 0) + (loaded ? 1 : 0);
  version_.revising = false;
  version_.end = 0;
  version_.first = name_;
}

void Schedule::conform_to(uint64_t revision) {
  version_.revision = std::min(version_.revision, revision);
  version_.revising = false;
}

void Schedule::succeed(const Schedule& previous, uint64_t steps) {
  const StateVersion& before = previous.version_;
  version_.history = before.history;
  version_.round = before.round;
  version_.work = before.work;
  version_.islands = before.islands;
  version_.revision = before.revision + 1;
  version_.end = 0;
  version_.first = name_;
  version_.tuning.pinned = before.tuning.pinned;
  start_plan();
  if (steps == 0) return;
  version_.step += steps;
  counts_.round_at = counts_.steps += steps;
  forget_steps();
}

bool Schedule::wants_other_fragments() const {
  return version_.amendment.id != 0 && version_.amendment.policy.fragments != policy_.fragments;
}

void Schedule::use_fragments_of(const Policy& policy) {
  if (policy.fragments == policy_.fragments) return;
  if (policy.fragments == 0 || policy.fragments > kMaxFragments) {
    throw std::invalid_argument("a policy has too few fragments, or too many");
  }
  take_back_round();
  own_policy_.fragments = policy.fragments;
  own_policy_.given.fragments = policy.given.fragments;
  policy_ = amended(own_policy_, version_.amendment);
  counts_.sent_at.assign(policy_.fragments, std::ranges::min(counts_.sent_at));
  if (policy_.tuned) {
    version_.plan.fragment = 0;
    version_.plan.span = policy_.fragments;
    version_.tuning.outdated = true;
  } else {
    version_.plan = plan_for(policy_, version_.round);
  }
}

void Schedule::forget_steps() { std::ranges::fill(counts_.sent_at, counts_.steps); }

}  // namespace zeroband
