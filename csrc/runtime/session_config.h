#pragma once

#include "protocol/control.h"

namespace zeroband {

// How one rank takes part in a run.
struct SessionConfig {
  std::string run;
  Profile profile;
  int32_t index_wish = -1;
  uint32_t rank = 0;
  std::vector<std::string> siblings;  // Addresses within the island, by rank.
  std::vector<std::string> seeds;     // Where to look for the coordinator.
  bool holds_seed = false;
  uint32_t workers = 0;  // Threads for arithmetic. With none, the data thread does it.
};
ZEROBAND_RECORD(SessionConfig, run, profile, index_wish, rank, siblings, seeds, holds_seed, workers)

}  // namespace zeroband
