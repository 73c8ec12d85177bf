// Which links a rank needs under a view.
#pragma once

#include "run/outer_state.h"

namespace zeroband {

struct Position {
  Id island = 0;
  uint32_t rank = 0;
  std::vector<std::string> siblings;  // Addresses within the island, by rank.
};

// `holding` and `tiling` are null until the island trains a model in this view.
std::map<LinkKey, std::string> links_needed(const View& view, const Position& self,
                                            bool makes_calls, const Holding* holding,
                                            const Tiling* tiling);

}  // namespace zeroband
