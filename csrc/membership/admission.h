// Which islands do not belong to the run: those of another protocol, settings, model or history.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// Why a hello cannot be taken at all; empty if it can.
std::string flaw_in(const Hello& hello);
// Its numbers are in the range that the coordinator's arithmetic assumes.
bool plausible(const Report& report);

struct Screening {
  std::vector<std::pair<IslandRecord*, Reason>> refused;
  std::vector<std::pair<IslandRecord*, const Offer*>>
      corrected;  // Each is to offer this model instead.
};

Screening screen(Roster& roster);

}  // namespace zeroband
