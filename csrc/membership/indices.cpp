#include "membership/indices.h"

#include <set>

namespace zeroband {

void assign_indices(Roster& roster) {
  // Indices in use for training come first, then those from checkpoints, then mere wishes.
  Islands islands = roster.all();
  std::ranges::stable_sort(islands, std::greater<>(), [](const IslandRecord* island) {
    return std::tuple(island->report().live, island->report().index_firm, island->has_view);
  });
  std::set<int32_t> taken;
  Islands unassigned;
  for (IslandRecord* island : islands) {
    const Report& report = island->report();
    // Other reports only echo a view, perhaps an old one.
    const bool claims = !island->has_view || (report.index_firm && !report.live);
    const int32_t wish = claims ? report.index : island->view.index;
    roster.next_index = std::max({roster.next_index, report.next_index, wish + 1});
    if (wish >= 0 && taken.insert(wish).second) {
      island->view.index = wish;
    } else {
      unassigned.push_back(island);
    }
  }
  for (IslandRecord* island : unassigned) {
    if (island->view.index < 0 || !taken.insert(island->view.index).second) {
      island->view.index = roster.next_index++;
    }
  }
}

}  // namespace zeroband
