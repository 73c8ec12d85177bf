#include "membership/state_choice.h"

namespace zeroband {
namespace {

std::string describe(const StateVersion& state) {
  return "round " + std::to_string(state.round) + ", " + std::to_string(state.work) +
         " island-steps";
}

// Some island still holds the present state. Once a revision has been offered only active holders
// count, so that it does not wait for one that was left behind as late while it was being agreed.
bool is_held(const Roster& roster) {
  const bool revised = roster.state.revising &&
                       roster.any([&](const IslandRecord& island) { return roster.ahead(island); });
  return roster.state.id != 0 && roster.any([&](const IslandRecord& island) {
    return roster.holds(island) &&
           (!revised || island.active() || island.phase() == Phase::returning);
  });
}

// The island's state should replace one that others still hold. It comes from the other side of a
// split, or from a later checkpoint of the same history. With equal work it wins only if no
// revision is involved: otherwise two sides could keep undoing each other's revisions.
bool challenges(const Roster& roster, const IslandRecord& island) {
  const StateVersion& own = island.report().state;
  const StateVersion& run = roster.state;
  if (own.id == run.id || !outranks(own, run)) return false;
  if (!island.report().live && own.history != run.history) return false;
  return own.work > run.work || (roster.matches(island) && !roster.ahead(island) && !run.revising);
}

// Beside a live state, a checkpoint counts only if it continues the same history.
bool is_foreign(const IslandRecord& island, const Islands& offering) {
  return !island.report().live && std::ranges::any_of(offering, [&](const IslandRecord* other) {
    return other->report().live && other->report().state.history != island.report().state.history;
  });
}

const IslandRecord* best_source(Roster& roster, bool held) {
  const Islands offering = roster.select([](const IslandRecord& island) {
    return island.report().state.id != 0 && (island.report().live || island.pending(OpKind::join));
  });
  const bool may_start =
      offering.size() >= roster.min_islands() ||
      std::ranges::any_of(offering, [](const IslandRecord* each) { return each->report().live; });
  const IslandRecord* best = nullptr;
  for (const IslandRecord* island : offering) {
    if ((held ? challenges(roster, *island) : may_start && !is_foreign(*island, offering)) &&
        (best == nullptr || outranks(island->report().state, best->report().state))) {
      best = island;
    }
  }
  return best;
}

}  // namespace

const IslandRecord* choose_state(Roster& roster, Id random) {
  const StateVersion before = roster.state;
  const bool held = is_held(roster);
  const IslandRecord* best = best_source(roster, held);
  if (best == nullptr) {
    if (!held && before.id != 0) {
      roster.log(EventKind::state_lost,
                 "no island is left that holds the state of " + describe(before));
      roster.state = {};
    }
    return nullptr;
  }

  roster.state = best->report().state;
  roster.terms = {best->offer->settings, best->offer->hardware};
  if (roster.state.history == 0) roster.state.history = random;
  const bool founding = !held && best->pending(OpKind::join);
  for (IslandRecord& island : roster.islands) {
    island.apply(StateReplaced{});
    island.view.founder = founding && island.pending(OpKind::join) && roster.matches(island);
  }
  const std::string source = best->name() + " (" + describe(roster.state) + ")";
  if (held) {
    roster.log(EventKind::state_replaced,
               "most work wins: the state of " + source + " replaces that of " + describe(before));
  } else if (founding) {
    roster.log(EventKind::started, "starting from the weights of " + source);
  }
  return best;
}

}  // namespace zeroband
