#include "membership/waiting.h"

#include "base/text.h"

namespace zeroband {
namespace {

Reason block_of(Roster& roster, const IslandRecord& island, const Islands& active, bool busy) {
  if (roster.state.id == 0 && !island.pending(OpKind::call)) {
    return too_few_islands(
        roster, roster.select([](const IslandRecord& each) { return each.pending(OpKind::join); }));
  }
  if (island.offer && roster.state.id != 0 && (!roster.matches(island) || roster.ahead(island))) {
    return {names_of(active) + " to train the same parameters as this island"};
  }
  if (!island.active()) {
    const Islands unlinked = unlinked_from(island, active);
    return !unlinked.empty() && unlinked.size() == active.size() ? no_link_to(unlinked) : Reason();
  }
  if (island.phase() != Phase::admitted || (busy && island.view.taking_part)) return {};
  const Islands others = roster.select(
      [](const IslandRecord& each) { return each.active() && !is_newcomer(each.phase()); });
  if (others.empty()) return {};
  return {names_of(others) + " to reach " +
          (island.pending(OpKind::call) ? "the same call" : "the next round")};
}

}  // namespace

Reason no_link_to(const Islands& islands) {
  std::vector<std::string> named;
  for (const IslandRecord* island : islands) {
    const std::string& address = island->profile.addresses.front();
    named.push_back(island->name() + " (" + (address.empty() ? "dials out only" : address) + ")");
  }
  return {"a link to " + list_of(named) +
          ": neither side can connect to the other; check firewalls, ZEROBAND_PORT and "
          "ZEROBAND_ADVERTISE"};
}

Reason too_few_islands(const Roster& roster, const Islands& present) {
  return {"more islands: ZEROBAND_MIN_ISLANDS is " + std::to_string(roster.min_islands()) +
              " and the run has " + (present.empty() ? "none" : "only " + names_of(present)) +
              " ready",
          Cause::too_few_islands};
}

void explain_blocks(Roster& roster) {
  const Islands active = roster.select(&IslandRecord::active);
  const bool busy = roster.any(&IslandRecord::waits_for_others);
  for (IslandRecord& island : roster.islands) {
    if (island.report().operation && !island.view.blocked) {
      island.view.blocked = block_of(roster, island, active, busy);
    }
  }
}

std::string whom_awaited(Roster& roster) {
  const auto first = std::ranges::find_if(roster.islands, &IslandRecord::waits_for_others);
  if (first == roster.islands.end()) return "";
  const std::string what = first->pending(OpKind::call)
                               ? "the call " + first->report().operation->signature
                               : "round " + std::to_string(roster.state.round + 1);
  if (const Islands absent = roster.select(&IslandRecord::absent); !absent.empty()) {
    return names_of(absent) + " to reach " + what;
  }
  const Islands moving = roster.select(
      [](const IslandRecord& island) { return island.view.taking_part && !island.report().vote; });
  return moving.empty() ? "" : names_of(moving) + " to finish the transfer for " + what;
}

}  // namespace zeroband
