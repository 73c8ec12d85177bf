// Whose state the run goes on from: at a start, after a hand-over, and when a split heals.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// Sets the roster's state. Returns the island that it came from, if it changed to another.
// `random` becomes the history of a state that has none.
const IslandRecord* choose_state(Roster& roster, Id random);

}  // namespace zeroband
