// Which links hold up a transfer that the other links have finished with.
#pragma once

#include "membership/island_record.h"

namespace zeroband {

// Both are empty if all links are alike, however slow.
struct SlowLinks {
  Islands islands;             // Every path of theirs is slow, so the fault is at their site.
  std::vector<Islands> paths;  // Otherwise, the pairs between which it lies.

  // Such as "the link of c"; empty if there is none.
  [[nodiscard]] std::string text() const;
};

SlowLinks slow_links(const Islands& participants);

}  // namespace zeroband
