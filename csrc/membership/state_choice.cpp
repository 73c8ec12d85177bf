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

// A lone island waits for no link, so it can take more steps than a larger side of a split. Those
// are not worth more: the side that has had more islands at work, for more time in all, wins.
bool outweighs(const StateVersion& a, const StateVersion& b) {
  const auto is_plain = [](const StateVersion& s) {
    return s.id != 0 && !s.revising && s.end == 0;
  };
  return is_plain(a) && is_plain(b) && a.epoch != 0 && a.epoch == b.epoch && a.model == b.model &&
         a.islands > b.islands && a.island_ms > b.island_ms;
}

// The winner counts the loser's work as its own, or the loser's checkpoint would replace it later.
void count_if_outweighed(StateVersion& winner, const StateVersion& loser) {
  if (outweighs(winner, loser)) winner.work = std::max(winner.work, loser.work + 1);
}

// The island's state should replace one that others still hold. It comes from the other side of a
// split, from a checkpoint, or from loaded weights before any work has been done. With equal work
// it wins only if no revision is involved: otherwise two sides could keep undoing each other's.
bool challenges(const Roster& roster, const IslandRecord& island) {
  const StateVersion& own = island.report().state;
  const StateVersion& run = roster.state;
  if (own.id == run.id) return false;
  if (outweighs(own, run)) return true;
  if (!outranks(own, run)) return false;
  const bool live = island.report().live;
  if (own.work > run.work) return live || !island.offer->other_run;
  const bool comparable =
      live || own.history == run.history || (own.work == 0 && own.loaded > run.loaded);
  return comparable && roster.matches(island) && !roster.ahead(island) && !run.revising;
}

// Beside a live state, or work that was saved under this run's name, a checkpoint of another name
// is what a rollback has left behind.
bool is_foreign(const IslandRecord& island, const Islands& offering) {
  const auto is_of_this_run = [](const IslandRecord* other) {
    return other->report().live || (other->report().state.work > 0 && !other->offer->other_run);
  };
  return !island.report().live && island.offer->other_run &&
         std::ranges::any_of(offering, is_of_this_run);
}

// An island that knows of more work than `island` would found the run from; null if there is none.
// Only an island that comes after the loss, with what the user has of that work, overrules it.
const IslandRecord* objector_to(const Roster& roster, const IslandRecord& island) {
  const StateVersion& own = island.report().state;
  if (island.report().is_trained()) return nullptr;
  for (const IslandRecord& other : roster.islands) {
    const Heard& heard = other.report().heard;
    if (heard.work == 0 || (own.id != 0 && heard.work <= own.work)) continue;
    const bool continues = own.work > 0 && (heard.history == 0 || own.history == heard.history);
    const bool has_loaded = other.offer && island.offer->loaded > other.offer->loaded;
    if (&other == &island || own.id == 0 || !(continues || has_loaded)) return &other;
  }
  return nullptr;
}

bool offers_state(const IslandRecord& island) {
  return island.offer && (island.report().live || island.pending(OpKind::join));
}

const IslandRecord* best_source(Roster& roster, bool held) {
  Islands offering = roster.select(offers_state);
  const bool enough = offering.size() >= roster.min_islands();
  std::erase_if(offering, [](const IslandRecord* each) { return each->report().state.id == 0; });
  const bool may_start = enough || std::ranges::any_of(offering, [](const IslandRecord* each) {
                           return each->report().live;
                         });
  const auto may_found = [&](const IslandRecord& island) {
    return may_start && !is_foreign(island, offering) && objector_to(roster, island) == nullptr;
  };
  const IslandRecord* best = nullptr;
  for (const IslandRecord* island : offering) {
    if ((held ? challenges(roster, *island) : may_found(*island)) &&
        (best == nullptr || outranks(island->report().state, best->report().state))) {
      best = island;
    }
  }
  return best;
}

// Not at once: a holder may be on its way from another coordinator, or be about to make its offer.
void warn_of(const Reason& missing, Roster& roster, Time now) {
  if (!missing) return roster.missing_since.reset();
  const Time since = roster.missing_since.emplace(roster.missing_since.value_or(now));
  const bool early = roster.any([&](const IslandRecord& island) {
    const Time from = island.offer ? since : std::max(since, island.operation_since);
    return now - from < std::min(island.heartbeat_timeout(), island.round_timeout() / 2);
  });
  if (early || std::exchange(roster.loss_logged, true)) return;
  roster.log(EventKind::state_lost, "not starting afresh, but waiting for " + missing.text);
}

}  // namespace

const IslandRecord* choose_state(Roster& roster, Id random, Time now) {
  const bool held = is_held(roster);
  for (const IslandRecord& island : roster.islands) {
    if (held) count_if_outweighed(roster.state, island.report().state);
  }
  const StateVersion before = roster.state;
  const IslandRecord* best = best_source(roster, held);
  if (best == nullptr) {
    if (!held && before.id != 0) {
      roster.log(EventKind::state_lost,
                 "no island is left that holds the state of " + describe(before));
      roster.state = {};
    }
    warn_of(held ? Reason() : missing_state(roster), roster, now);
    return nullptr;
  }

  roster.state = best->report().state;
  roster.terms = {best->offer->settings, best->offer->hardware};
  if (roster.state.history == 0) roster.state.history = random;
  if (roster.state.epoch == 0) roster.state.epoch = random;
  if (held) count_if_outweighed(roster.state, before);
  roster.missing_since.reset();
  roster.loss_logged = false;
  const bool founding = !held && best->pending(OpKind::join);
  for (IslandRecord& island : roster.islands) {
    island.apply(StateReplaced{});
    island.caught_up = island.paced = false;
    island.view.founder = founding && island.pending(OpKind::join) && roster.matches(island);
  }
  const std::string source = best->name() + " (" + describe(roster.state) + ")";
  if (held && roster.state.work == 0 && roster.state.loaded > before.loaded) {
    roster.log(EventKind::state_replaced,
               "the weights that " + best->name() + " has loaded replace the run's fresh ones");
  } else if (held) {
    roster.log(EventKind::state_replaced,
               "most work wins: the state of " + source + " replaces that of " + describe(before));
  } else if (founding) {
    roster.log(EventKind::started, "starting from the weights of " + source);
  }
  return best;
}

Reason missing_state(const Roster& roster) {
  const IslandRecord* objector = nullptr;
  for (const IslandRecord& island : roster.islands) {
    if (!offers_state(island)) continue;
    objector = objector_to(roster, island);
    // A checkpoint from before the first round has no work to object with, but may be damaged too.
    if (objector == nullptr && island.report().state.id == 0) objector = &island;
    if (objector == nullptr) return {};
  }
  if (objector == nullptr) return {};
  if (objector->offer && objector->report().state.id == 0) {
    return {"an island with a sound copy of the run's state, because that of " + objector->name() +
                " is damaged. Start an island from a sound checkpoint, or restart all from the "
                "model's weights alone",
            Cause::state_lost};
  }
  const Heard& heard = objector->report().heard;
  return {"an island with the run's trained state (" +
              describe({.round = heard.round, .work = heard.work}) +
              "), whose holders have gone. Start an island from a checkpoint of the run; to go on "
              "from what these islands have, restart them all",
          Cause::state_lost};
}

}  // namespace zeroband
