// Gives each island an index of its own, which it keeps across restarts where it can.
#pragma once

#include "membership/roster.h"

namespace zeroband {

void assign_indices(Roster& roster);

}  // namespace zeroband
