// What the votes on an operation amount to. Voters are the participants, longest-serving first.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// There are participants, and all have voted on the view's ballot, for one kind of operation.
bool all_voted(const Roster& roster, const View& view);
// Likewise for a call beside their round. If their calls differ, this never holds: the round
// commits first, and the calls are then judged as ordinary ones.
bool all_voted_on_concurrent_call(const Roster& roster, const View& view);

// How the voters' calls disagree; empty if they do not, or if some are not in a call.
Reason call_mismatch(const Islands& voters);
// It logs a change of plan.
Outcome round_outcome(Roster& roster, Id ballot, Time now);
Outcome call_outcome(const Islands& voters, const StateVersion& state, Id ballot);
Outcome concurrent_call_outcome(const Islands& voters, const StateVersion& state, Id ballot);

}  // namespace zeroband
