#include "membership/group.h"

namespace zeroband {

uint32_t Group::min_islands() const {
  uint32_t most = 1;
  for (const Seat& seat : seats) most = std::max(most, seat.profile.min_islands);
  return most;
}

std::vector<Seat*> Group::participants() {
  auto found = select([](const Seat& seat) { return seat.place.taking_part; });
  std::ranges::sort(found, [](const Seat* a, const Seat* b) {
    return std::tie(a->place.seniority, a->name()) < std::tie(b->place.seniority, b->name());
  });
  return found;
}

std::string names_of(const std::vector<Seat*>& seats) {
  std::vector<std::string> names;
  names.reserve(seats.size());
  for (const Seat* seat : seats) names.push_back(seat->name());
  return list_of(names);
}

}  // namespace zeroband
