// How long the run waits for an island: to come to an operation, to get its data across, or to
// catch up.
//
// A joiner that receives updates more slowly than the run makes them would never get in. So while
// its download flows, each commit waits until it has gained on the run. That slows rounds to about
// what they will take once it is in. An island whose link has once held the run up for the round
// timeout is remembered as too slow, and is not waited for like that again.
//
// A tuned run waits for a late island only for the plan's grace. The island is then excused: it
// catches up when it comes, and keeps its steps.
#pragma once

#include "membership/roster.h"

namespace zeroband {

using Refusals = std::vector<std::pair<IslandRecord*, Reason>>;

// Goes on without the islands whose time is over. Returns those that must leave the run.
Refusals enforce_deadlines(Roster& roster, Time now);

// The joiners for which the commit of the round under way waits.
Islands lagging_joiners(Roster& roster, Time now);

// The excused islands for which a sync() or the last round waits, until they have caught up.
Islands missed_islands(Roster& roster);

// To be called at each commit, while the roster still has the state from before it.
void note_commit(Roster& roster, Time now, bool is_round);

}  // namespace zeroband
