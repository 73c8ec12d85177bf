#include "membership/waiting.h"

#include "base/text.h"
#include "membership/deadlines.h"
#include "membership/state_choice.h"

namespace zeroband {
namespace {

struct Block {
  Reason reason;
  bool patient = false;
};

Block block_of(Roster& roster, const IslandRecord& island, const Islands& active, bool busy,
               Time now) {
  if (roster.state.id == 0 && !island.pending(OpKind::call)) {
    return {why_no_start(roster, roster.select([](const IslandRecord& each) {
      return each.pending(OpKind::join);
    }))};
  }
  if (island.offer && roster.state.id != 0 && (!roster.matches(island) || roster.ahead(island))) {
    return {{names_of(active) + " to train the same parameters as this island"},
            roster.ahead(island)};
  }
  if (!island.active()) {
    const Islands unlinked = unlinked_from(island, active);
    if (!unlinked.empty() && unlinked.size() == active.size()) return {no_link_to(unlinked)};
    if (island.view.role != Role::idle || island.pending(OpKind::call)) return {};
    const Islands earlier =
        roster.select([&](const IslandRecord& each) { return each.downloads(now); });
    return earlier.empty() ? Block()
                           : Block{{names_of(earlier) + " to fetch the run's state first"}, true};
  }
  if (island.phase() != Phase::admitted || (busy && island.view.taking_part)) return {};
  const Islands others = roster.select(
      [](const IslandRecord& each) { return each.active() && !is_newcomer(each.phase()); });
  if (others.empty()) return {};
  return {{names_of(others) + " to reach " +
           (island.pending(OpKind::call) ? "the same call" : "the next round")},
          true};
}

}  // namespace

Reason no_link_to(const Islands& islands) {
  std::vector<std::string> named;
  for (const IslandRecord* island : islands) {
    const std::string& address = island->profile.addresses.front();
    named.push_back(island->name() + " (" + (address.empty() ? "dials out only" : address) + ")");
  }
  return {
      "a link to " + list_of(named) +
      ": neither side can connect to the other, nor both to one relay; check firewalls, "
      "ZEROBAND_PORT and ZEROBAND_ADVERTISE, or run `zeroband coordinator` where both reach it"};
}

Reason why_no_start(const Roster& roster, const Islands& present) {
  if (Reason missing = missing_state(roster)) return missing;
  return {"more islands: ZEROBAND_MIN_ISLANDS is " + std::to_string(roster.min_islands()) +
              " and the run has " + (present.empty() ? "none" : "only " + names_of(present)) +
              " ready",
          Cause::too_few_islands};
}

void explain_blocks(Roster& roster, Time now) {
  const Islands active = roster.select(&IslandRecord::active);
  const bool busy = roster.any(&IslandRecord::waits_for_others);
  for (IslandRecord& island : roster.islands) {
    if (island.report().operation && !island.view.blocked) {
      Block block = block_of(roster, island, active, busy, now);
      island.view.blocked = std::move(block.reason);
      island.view.patient = block.patient;
    }
  }
}

std::string whom_awaited(Roster& roster, Time now) {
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
  if (moving.empty()) {
    const Islands missed = missed_islands(roster);
    const Islands lagging = missed.empty() ? lagging_joiners(roster, now) : missed;
    return lagging.empty() ? "" : names_of(lagging) + " to catch up";
  }
  const bool one_link = roster.transfer && !roster.transfer->suspect.empty();
  return (one_link ? roster.transfer->suspect : names_of(moving)) + " to finish the transfer for " +
         what;
}

}  // namespace zeroband
