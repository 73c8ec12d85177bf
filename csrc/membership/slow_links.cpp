#include "membership/slow_links.h"

#include <algorithm>

#include "base/text.h"

namespace zeroband {
namespace {

bool has_backlog(const IslandRecord& from, const IslandRecord& to) {
  return std::ranges::binary_search(from.report().backlogged, to.profile.id);
}

}  // namespace

std::string SlowLinks::text() const {
  if (!islands.empty()) return "the link of " + names_of(islands);
  std::vector<std::string> named;
  named.reserve(paths.size());
  for (const Islands& pair : paths) named.push_back("the link between " + names_of(pair));
  return list_of(named);
}

SlowLinks slow_links(const Islands& participants) {
  SlowLinks slow;
  if (std::ranges::all_of(
          participants, [](const IslandRecord* each) { return each->report().backlogged.empty(); }))
    return slow;
  std::vector<bool> has_quick_path(participants.size());
  for (size_t i = 0; i < participants.size(); ++i) {
    for (size_t j = i + 1; j < participants.size(); ++j) {
      IslandRecord& a = *participants[i];
      IslandRecord& b = *participants[j];
      if (a.view.share == 0 && b.view.share == 0) continue;  // They send each other nothing.
      if (has_backlog(a, b) || has_backlog(b, a)) {
        slow.paths.push_back({&a, &b});
      } else {
        has_quick_path[i] = has_quick_path[j] = true;
      }
    }
  }
  for (size_t i = 0; i < participants.size(); ++i) {
    if (!has_quick_path[i]) slow.islands.push_back(participants[i]);
  }
  return slow.islands.size() == participants.size() ? SlowLinks() : slow;
}

}  // namespace zeroband
