#include "membership/messages.h"

#include <algorithm>
#include <tuple>

namespace zeroband {

bool outranks(const Lineage& a, const Lineage& b) {
  return std::tie(a.work, a.revision, a.islands, b.first, a.round, a.id) >
         std::tie(b.work, b.revision, b.islands, a.first, b.round, b.id);
}

const Place* View::find(Id island) const {
  const auto found = std::ranges::find(places, island, &Place::id);
  return found == places.end() ? nullptr : &*found;
}

std::string list_of(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += names[i];
  }
  return text;
}

}  // namespace zeroband
