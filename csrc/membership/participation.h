// Who is active, who takes part in the next operation, and who sums which share of it.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// Reviews each island's phase, and fills in the rest of its view to match.
void decide_participation(Roster& roster, Time now);

// The island has reached the operation that the others are in already. That changes nothing that
// decide_participation() has decided.
bool follows_the_others(const Roster& roster, const IslandRecord& island);

}  // namespace zeroband
