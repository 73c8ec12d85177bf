#include "diloco/plan.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace zeroband {
namespace {

// With H as a time, the first round comes after this many steps, which show the island's pace.
constexpr uint64_t kCalibrationSteps = 4;
constexpr double kMostSteps = 1e15;

// A round in flight must land before the next begins.
uint64_t whole_steps(double seconds, double pace, uint64_t overlap) {
  const double steps = std::fmin(std::fmax(std::nearbyint(seconds / pace), 0), kMostSteps);
  return std::max(overlap + 1, static_cast<uint64_t>(steps));
}

}  // namespace

Policy amended(const Policy& own, const Amendment& amendment) {
  if (amendment.id == 0) return own;
  Policy policy = amendment.policy;
  if (std::exchange(policy.fragments, own.fragments) != own.fragments) {
    policy.given.fragments = own.given.fragments;
  }
  return policy;
}

RoundPlan plan_for(const Policy& policy, uint64_t rounds) {
  const uint64_t fragments = std::max(policy.fragments, 1U);
  const uint64_t fragment = rounds % fragments;
  const uint64_t period = policy.period_steps;
  return {.fragment = static_cast<uint32_t>(fragment),
          .gap = period == 0
                     ? std::max(kCalibrationSteps, policy.overlap + 1)
                     : (period * (fragment + 1) / fragments) - (period * fragment / fragments),
          .overlap = policy.overlap,
          .codec_up = policy.codec_up,
          .codec_down = policy.codec_down,
          .lr = policy.lr,
          .momentum = policy.momentum,
          .feedback = policy.codec_up == CodecId::int2};
}

RoundPlan next_plan(const Policy& policy, const Outcome& committed) {
  RoundPlan plan = plan_for(policy, committed.state.round);
  if (policy.period_steps != 0) return plan;
  double slowest = 0;
  for (const Contributor& each : committed.contributors) slowest = std::max(slowest, each.pace);
  if (slowest == 0) {
    plan.seconds = committed.state.plan.seconds;
    return plan;
  }
  // The slowest island takes a whole number of steps, and the others fill the same time.
  const double wanted = policy.period_seconds / std::max(policy.fragments, 1U);
  plan.seconds = static_cast<double>(whole_steps(wanted, slowest, plan.overlap)) * slowest;
  return plan;
}

uint64_t steps_to_fill(const RoundPlan& plan, double pace) {
  return whole_steps(plan.seconds, pace, plan.overlap);
}

std::vector<uint32_t> assign_fragments(std::span<const int64_t> volumes, uint32_t fragments) {
  std::vector<size_t> order(volumes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return volumes[index]; });
  std::vector<int64_t> loads(std::max(fragments, 1U));
  std::vector<uint32_t> chosen(volumes.size());
  for (const size_t index : order) {
    const auto least = std::ranges::min_element(loads);
    *least += volumes[index];
    chosen[index] = static_cast<uint32_t>(least - loads.begin());
  }
  return chosen;
}

}  // namespace zeroband
