// Whose state the run goes on from: at a start, after a hand-over, and when a split heals.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// Sets the roster's state. Returns the island that it came from, if it changed to another.
// `random` becomes the history and the epoch of a state that has none.
const IslandRecord* choose_state(Roster& roster, Id random, Time now);

// Empty unless the run cannot start because a trained state is known to have been lost.
Reason missing_state(const Roster& roster);

}  // namespace zeroband
