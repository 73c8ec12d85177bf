// Keeps bad pseudo-gradients out of a round.
//
// An outlier is far larger than the other islands', and also than any that the run has let through.
// The first test passes a warm-up, which all islands share. The second passes an island whose
// schedule has restarted, and one that only seems large beside an island that is warming up.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// The steps behind a voter's pseudo-gradient; 0 if that is left out.
uint64_t round_weight(const IslandRecord& voter);

// Leaves out non-finite pseudo-gradients and clips outliers. True if the round must be redone.
bool rescale(const Islands& voters, Roster& roster);

double peak_after(const Islands& voters, const StateVersion& state);

}  // namespace zeroband
