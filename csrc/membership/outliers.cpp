#include "membership/outliers.h"

#include <algorithm>

namespace zeroband {
namespace {

// Times the other islands' norm for each step.
constexpr double kOutlierRatio = 10;
constexpr double kOutlierRatioOfFirstPair = 100;    // Two islands, and no earlier round to go by.
constexpr double kOutlierRatioAfterRevision = 1e4;  // One island alone may have thawed a layer.
constexpr double kLargestPeakRatio = 3;
// Times the run's peak. One other island is a weaker witness than a median, and none is weaker yet.
constexpr double kOverPeakAlone = 100;
constexpr double kOverPeakInPair = 10;
constexpr double kOverPeak = 2;

double norm_per_step(const IslandRecord* voter) {
  const uint64_t steps = std::max(round_weight(*voter), voter->report().operation->undiscounted);
  return voter->report().vote->norm / static_cast<double>(steps);
}

double largest_normal(double usual, size_t counted, const StateVersion& state) {
  if (state.settling > 0) {
    return std::max(kOutlierRatioAfterRevision * usual, kOverPeakInPair * state.peak);
  }
  if (counted == 1) return kOverPeakAlone * state.peak;
  if (counted > 2) return std::max(kOutlierRatio * usual, kOverPeak * state.peak);
  if (state.peak == 0) return kOutlierRatioOfFirstPair * usual;
  return std::max(kOutlierRatio * usual, kOverPeakInPair * state.peak);
}

bool clip(Islands counted, Roster& roster) {
  if (counted.empty()) return false;
  std::ranges::sort(counted, {}, norm_per_step);
  const IslandRecord* witness = counted[(counted.size() - 1) / 2];
  const bool witnessed = counted.size() > 1 && norm_per_step(witness) > 0;
  const double usual = witnessed ? norm_per_step(witness) : roster.state.peak;
  if (usual == 0) return false;
  std::string what =
      counted.size() > 2 ? "the median norm" : "the norm of " + witness->name() + "'s";
  if (!witnessed) what = "the run's largest norm so far";
  const double largest = largest_normal(usual, counted.size(), roster.state);
  bool changed = false;
  for (IslandRecord* voter : counted) {
    if (voter->view.scale != 1 || norm_per_step(voter) <= largest) continue;
    // A few steps go further, for each, than many do, and a tuned run's islands differ widely.
    const bool tuned = voter->offer && voter->offer->policy.tuned;
    if (tuned && witnessed &&
        voter->report().vote->norm <= kOverPeak * witness->report().vote->norm) {
      continue;
    }
    const double ratio = norm_per_step(voter) / usual;
    voter->view.scale = 1 / ratio;
    changed = true;
    roster.log(EventKind::clipped,
               voter->name() + " sent an update " +
                   std::to_string(static_cast<uint64_t>(std::min(ratio, 1e18))) + " times " + what +
                   ", which is clipped to that norm");
  }
  return changed;
}

}  // namespace

uint64_t round_weight(const IslandRecord& voter) {
  return voter.view.scale == 0 ? 0 : voter.report().operation->weight;
}

bool rescale(const Islands& voters, Roster& roster) {
  bool changed = false;
  Islands counted;
  for (IslandRecord* voter : voters) {
    if (round_weight(*voter) == 0) continue;
    if (voter->report().vote->finite) {
      counted.push_back(voter);
    } else {
      voter->view.scale = 0;
      changed = true;
      roster.log(EventKind::non_finite,
                 voter->name() + " sent a non-finite update, which is left out");
    }
  }
  // An island that is alone in the run trains as it would without zeroband.
  return (voters.size() > 1 && clip(std::move(counted), roster)) || changed;
}

// One island cannot raise the peak far beyond the others' norm, or a slow blow-up would raise its
// own limit.
double peak_after(const Islands& voters, const StateVersion& state) {
  std::vector<double> norms;
  for (const IslandRecord* voter : voters) {
    if (round_weight(*voter) != 0) norms.push_back(voter->view.scale * norm_per_step(voter));
  }
  if (norms.empty()) return state.peak;
  std::ranges::sort(norms);
  const double usual = norms[(norms.size() - 1) / 2];
  const bool limited = state.peak > 0 && state.settling == 0 && usual > 0;
  return std::max(state.peak,
                  limited ? std::min(norms.back(), kLargestPeakRatio * usual) : norms.back());
}

}  // namespace zeroband
