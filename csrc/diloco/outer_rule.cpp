#include "diloco/outer_rule.h"

#include <cmath>

namespace zeroband {
namespace {

constexpr double kStretchOverGain = 1.4;
constexpr double kMostMomentum = 0.9;
// Early updates are large and agree, so momentum is held down: to a half after this many periods.
constexpr double kPeriodsToWarmUp = 10;
// Rates are multiples of its inverse, so that the order of adding up squares does not show in them.
constexpr double kLevels = 256;

float level_of(double rate) { return static_cast<float>(std::round(rate * kLevels) / kLevels); }

struct Likeness {
  double kept;       // The part of the pseudo-gradients' squares that their mean has.
  double unrelated;  // What that would be if they shared only noise.
};

std::optional<Likeness> likeness_of(std::span<const Contributor> contributors,
                                    std::span<const Sums> sums) {
  double total = 0;
  for (const Contributor& each : contributors) total += static_cast<double>(each.weight);
  double own_squares = 0;
  double mean_squares = 0;
  double unrelated = 0;
  // Two islands each work out the whole mean, and more divide it among them.
  const double copies = contributors.size() == 2 ? 2 : 1;
  for (size_t i = 0; i < contributors.size(); ++i) {
    const double share = static_cast<double>(contributors[i].weight) / total;
    own_squares += share * std::pow(contributors[i].scale * contributors[i].norm, 2);
    mean_squares += (sums[i].mean_squares / copies) - (share * share * sums[i].codec_squares);
    unrelated += share * share;
  }
  if (!(own_squares > 0) || !std::isfinite(own_squares + mean_squares)) return std::nullopt;
  return Likeness{std::min(mean_squares / own_squares, 1.0), std::min(unrelated, 1.0)};
}

}  // namespace

double gain_of(std::span<const Contributor> contributors, std::span<const Sums> sums) {
  const std::optional<Likeness> likeness = likeness_of(contributors, sums);
  return likeness ? 1 / std::max(likeness->kept, likeness->unrelated) : 1;
}

std::optional<double> agreement_of(std::span<const Contributor> contributors,
                                   std::span<const Sums> sums) {
  const std::optional<Likeness> likeness = likeness_of(contributors, sums);
  if (!likeness || likeness->unrelated == 1) return std::nullopt;
  return std::max((likeness->kept - likeness->unrelated) / (1 - likeness->unrelated), -1.0);
}

OuterRates outer_rates(const Policy& policy, double gain, double periods) {
  const double stretch = kStretchOverGain * gain;
  if (policy.given.momentum) {
    const float lr = std::max(level_of(std::min(1.0, stretch * (1 - policy.momentum))),
                              static_cast<float>(1 / kLevels));
    return {policy.given.lr ? policy.lr : lr, policy.momentum};
  }
  const float lr = policy.given.lr ? policy.lr : 1;
  const double most = std::min(kMostMomentum, periods / (periods + kPeriodsToWarmUp));
  return {lr, level_of(std::clamp(1 - (lr / stretch), 0.0, most))};
}

}  // namespace zeroband
