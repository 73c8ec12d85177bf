// Says in words what an island or the run waits for.
#pragma once

#include "membership/roster.h"

namespace zeroband {

Reason no_link_to(const Islands& islands);
Reason why_no_start(const Roster& roster, const Islands& present);

// Sets `blocked` on each island whose operation only a change elsewhere can help.
void explain_blocks(Roster& roster, Time now);

// Whom the operation under way waits for; empty if nobody.
std::string whom_awaited(Roster& roster, Time now);

}  // namespace zeroband
