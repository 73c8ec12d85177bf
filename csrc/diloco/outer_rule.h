// The outer rates of a tuned run, which follow how much the islands agree.
//
// With pseudo-gradients d_i and their mean d, gain = mean(|d_i|^2) / |d|^2 runs from 1, when the
// islands agree, to their number, when they share only noise. The mean can safely be stretched by
// about that factor, and momentum mu stretches it by lr / (1 - mu).
#pragma once

#include <span>

#include "kernels/outer_step.h"
#include "protocol/operation.h"

namespace zeroband {

// `sums` are those of each contributor's vote. The noise of a codec with error feedback is taken
// out, or it would pass for disagreement.
double gain_of(std::span<const Contributor> contributors, std::span<const Sums> sums);
// About the mean cosine between two islands' pseudo-gradients. Nothing unless two had any.
std::optional<double> agreement_of(std::span<const Contributor> contributors,
                                   std::span<const Sums> sums);

// `periods` have gone before this round's.
OuterRates outer_rates(const Policy& policy, double gain, double periods);

}  // namespace zeroband
