#include "reference.h"

#include <cmath>

namespace zeroband::simulation {
namespace {

constexpr double kRounding = 1e-6;  // Of a few float32 operations, relative to their operands.

// The most that a codec changes a value, as a part of the largest value.
double error_of(CodecId codec) {
  if (codec == CodecId::int2) return 1;
  if (codec == CodecId::int4) return kRounding + (0.5 / 7);
  if (codec == CodecId::int8) return kRounding + (0.5 / 127);
  return kRounding + (codec == CodecId::bf16 ? 0x1p-8 : 0);
}

bool near(double value, double expected, double error, double operands) {
  return std::abs(value - expected) <= error + (kRounding * operands);
}

}  // namespace

void Reference::on_commit(const Outcome& outcome, bool is_call) {
  Ballot& ballot = ballots_.at(outcome.ballot);
  if (ballot.outcome) {
    const auto terms = [](const Contributor& each) {
      return std::tuple(each.id, each.weight, each.scale);
    };
    require(
        std::ranges::equal(outcome.contributors, ballot.outcome->contributors, {}, terms, terms) &&
            outcome.state.id == ballot.outcome->state.id && outcome.plan == ballot.outcome->plan,
        "one ballot had two outcomes");
    return;
  }
  ballot.outcome = outcome;
  note_work(outcome.state);
  for (const Contributor& each : outcome.contributors) {
    require(ballot.parts.contains(each.id), "a contributor never began the ballot");
    const Part& part = ballot.parts[each.id];
    const bool left_out = !is_call && (outcome.state.revising || each.scale == 0);
    require(each.weight == (left_out ? 0 : part.weight), "a result was divided by the wrong total");
    require(is_call || part.from == ballot.parts[outcome.contributors.front().id].from,
            "islands began one round from different states");
  }
}

size_t Reference::contributors_to(Id ballot) const {
  return ballots_.at(ballot).outcome.value().contributors.size();
}

void Reference::note_work(const StateVersion& state) {
  most_work_[state.history] = std::max(most_work_[state.history], state.work);
}

uint64_t Reference::most_work_beside(Id history) const {
  uint64_t most = 0;
  for (const auto& [other, work] : most_work_) {
    if (other != history) most = std::max(most, work);
  }
  return most;
}

void Reference::define(Id id, const State& state) {
  const State& known = states_.try_emplace(id, state).first->second;
  require(same_bits(known.anchor, state.anchor) && same_bits(known.momentum, state.momentum),
          "two islands have different values of one state");
}

// A round's state is named after its ballot. The first values seen of it must be near the
// reference's, and all later ones must be the same bits.
void Reference::check_state(Id id, const State& state) {
  while (!states_.contains(id)) {
    const auto found = ballots_.find(id);
    require(found != ballots_.end() && found->second.outcome, "a state that nothing has committed");
    const Ballot& ballot = found->second;
    states_[id] = state;
    id = ballot.parts.at(ballot.outcome->contributors.front().id).from;
    if (ballot.outcome->has_weight()) return check_step(ballot, states_.at(id), state);
  }
  define(id, state);
}

// A tuned run says what it has chosen.
RoundPlan Reference::plan_of(const Outcome& outcome) const {
  return outcome.plan.value_or(
      RoundPlan{.fragment = static_cast<uint32_t>((outcome.state.round - 1) % policy_.fragments),
                .codec_up = policy_.codec_up,
                .codec_down = policy_.codec_down,
                .lr = policy_.lr,
                .momentum = policy_.momentum});
}

// Once every contributor's new residual is known, so is what each has sent. The step must then be
// right but for the error of the mean's own codec.
void Reference::check_residual(const Outcome& outcome, Id island, const Values& before,
                               const Values& after) {
  const Contributor* own = outcome.find(island);
  const bool sent = own != nullptr && own->weight > 0;
  for (size_t i = 0; i < after.size(); ++i) {
    require(after[i] == before[i] ||
                (sent && plan_of(outcome).covers(fragment_at(i, policy_.fragments))),
            "a residual changed outside a commit");
  }
  if (!sent) return;
  Ballot& ballot = ballots_.at(outcome.ballot);
  ballot.residuals[island] = after;
  check_step(ballot, states_.at(ballot.parts.at(island).from), states_.at(outcome.state.id));
}

Reference::Mean Reference::mean_of(const Ballot& ballot, const State& before) const {
  const RoundPlan plan = plan_of(*ballot.outcome);
  double total = 0;
  for (const Contributor& each : ballot.outcome->contributors) {
    total += static_cast<double>(each.weight);
  }
  Mean mean{std::vector<double>(before.anchor.size())};
  for (const Contributor& each : ballot.outcome->contributors) {
    if (each.weight == 0) continue;
    const Values& held = *ballot.parts.at(each.id).values;
    const Values& carried = ballot.parts.at(each.id).residual;
    const auto left = ballot.residuals.find(each.id);
    const bool known = left != ballot.residuals.end();
    const double factor = static_cast<double>(each.weight) / total;
    double largest = 0;
    for (size_t i = 0; i < held.size(); ++i) {
      if (!plan.covers(fragment_at(i, policy_.fragments))) continue;
      const double own = gradients_ ? held[i] : static_cast<double>(before.anchor[i]) - held[i];
      const double sent = (each.scale * own) + (carried.empty() ? 0 : carried[i]);
      mean.values[i] += factor * (sent - (known ? left->second[i] : 0));
      largest = std::max(largest, std::abs(sent));
    }
    mean.error += factor * largest * (known ? kRounding : error_of(plan.codec_up));
  }
  double largest = 0;
  for (const double value : mean.values) largest = std::max(largest, std::abs(value));
  mean.error += (largest + mean.error) * error_of(plan.codec_down);
  return mean;
}

void Reference::check_step(const Ballot& ballot, const State& before, const State& after) const {
  require(after.anchor.size() == before.anchor.size(), "a round changed the model");
  const RoundPlan plan = plan_of(*ballot.outcome);
  const auto [mean, error] = mean_of(ballot, before);
  const double lr = plan.lr;
  const double beta = plan.momentum;
  for (size_t i = 0; i < mean.size(); ++i) {
    if (!plan.covers(fragment_at(i, policy_.fragments))) {
      require(after.anchor[i] == before.anchor[i] && after.momentum[i] == before.momentum[i],
              "a round moved another fragment");
      continue;
    }
    const double momentum = (beta * before.momentum[i]) + mean[i];
    const double anchor = before.anchor[i] - (lr * (mean[i] + (beta * momentum)));
    const double operands =
        std::abs(before.anchor[i]) + std::abs(before.momentum[i]) + std::abs(mean[i]);
    require(near(after.momentum[i], momentum, error, operands) &&
                near(after.anchor[i], anchor, lr * (1 + beta) * error, operands),
            "a state is not the outer step on the weighted mean");
  }
}

// Calls sum small whole numbers, so they are exact.
void Reference::check_call(Id ballot, const Values& result) const {
  const auto& [parts, outcome, residuals] = ballots_.at(ballot);
  for (size_t i = 0; i < result.size(); ++i) {
    double sum = 0;
    for (const Contributor& each : outcome.value().contributors)
      sum += parts.at(each.id).values->at(i);
    require(result[i] == sum, "a call's result is not the sum of its contributors");
  }
}

}  // namespace zeroband::simulation
