#include "membership/participation.h"

#include <map>
#include <set>

#include "collective/shares.h"
#include "membership/waiting.h"

namespace zeroband {
namespace {

// A change of shares restarts operations that have just begun, so it must be worth that.
constexpr double kWorthwhileSpeedup = 1.1;

using Reviews = std::map<const IslandRecord*, Review>;

// A new run starts once enough islands want in. One that ran under another coordinator goes on.
bool try_to_start(Roster& roster) {
  const Islands ready =
      roster.select([](const IslandRecord& island) { return island.report().wants_in; });
  const bool resumed = std::ranges::any_of(ready, [](const IslandRecord* island) {
    return island->report().active || island->report().live;
  });
  roster.started = resumed || ready.size() >= roster.min_islands();
  if (resumed) return true;
  const Reason blocked = roster.started ? Reason() : why_no_start(roster, ready);
  for (IslandRecord* island : ready) {
    island->view.blocked = blocked;
    if (roster.started) island->apply(RunStarted{});
  }
  return roster.started;
}

bool is_busy(const Roster& roster) {
  return roster.any([&](const IslandRecord& island) {
    return island.waits_for_others() && roster.holds(island);
  });
}

Reviews review_islands(const Roster& roster, Time now) {
  const StateVersion& state = roster.state;
  const bool busy = is_busy(roster);
  std::set<Id> layouts;
  for (const IslandRecord& island : roster.islands) {
    if (island.view.role == Role::idle) continue;
    layouts.insert(island.view.layout);
    if (!island.download_layouts) continue;
    for (const auto& [id, layout] : *island.download_layouts) layouts.insert(id);
  }
  // With no donor, a download must not keep out the island that would be one.
  const bool donates = roster.any([&](const IslandRecord& island) {
    return island.active() && roster.holds(island);
  }) && roster.any([&](const IslandRecord& island) {
    return island.downloads(now) && !roster.holds(island);
  });
  Reviews reviews;
  for (const IslandRecord& island : roster.islands) {
    const Report& report = island.report();
    const bool holds = roster.holds(island);
    reviews[&island] = {.eligible = (holds || (roster.matches(island) && !state.revising)) &&
                                    !roster.ahead(island) && !(island.left_out && busy),
                        .holds = holds,
                        .in_step = report.live && report.state.id == state.id,
                        .founder = island.view.founder,
                        .joins = island.pending(OpKind::join),
                        .in_round = island.pending(OpKind::round),
                        .calls = island.pending(OpKind::call),
                        .adopted = report.adopted,
                        .caught_up = island.caught_up,
                        .pauses_run = island.pauses_run(),
                        .run_busy = busy,
                        .run_donates = donates,
                        .layout_in_use = state.id == 0 || layouts.contains(island.layout),
                        .excused = island.excused_until.has_value()};
  }
  return reviews;
}

// An all-reduce needs one island that has a link to all the others. Until there is one, leave out
// the island that is least missed: one without the state, then one that is not active yet, then the
// one with most broken links, then the latest to have joined.
void leave_out_unlinked(Roster& roster, Reviews& reviews) {
  const auto prospect = [&](const IslandRecord& island) {
    return next_phase(island.phase(), reviews[&island]);
  };
  Islands candidates =
      roster.select([&](const IslandRecord& island) { return is_active(prospect(island)); });
  while (!candidates.empty()) {
    std::map<const IslandRecord*, Islands> unlinked;
    for (const IslandRecord* island : candidates) {
      unlinked[island] = unlinked_from(*island, candidates);
      if (unlinked[island].empty()) return;
    }
    IslandRecord* worst = std::ranges::max(candidates, {}, [&](const IslandRecord* island) {
      return std::tuple(is_entering(prospect(*island)), !island->active(), unlinked[island].size(),
                        island->view.seniority, island->name());
    });
    worst->view.blocked = no_link_to(unlinked[worst]);
    reviews[worst].cut_off = true;
    std::erase(candidates, worst);
  }
}

void update_phases(Roster& roster, Time now) {
  Reviews reviews = review_islands(roster, now);
  leave_out_unlinked(roster, reviews);
  uint64_t seniority = 0;
  for (const IslandRecord& island : roster.islands) {
    seniority = std::max({seniority, island.view.seniority, island.report().seniority});
  }
  // Islands that are admitted together get seniority in this order.
  Islands by_name = roster.all();
  std::ranges::sort(by_name, {}, &IslandRecord::name);
  for (IslandRecord* island : by_name) {
    const Phase before = island->phase();
    const Review& review = reviews[island];
    island->apply(review);
    if (is_active(before) && review.cut_off) {
      roster.log(EventKind::slow_link,
                 island->name() + " is left out until it has " + island->view.blocked.text);
    }
    if (!island->active()) continue;
    island->let_in = island->let_in || (roster.state.id != 0 && review.holds);
    if (is_active(before)) continue;
    const Report& report = island->report();
    const bool keeps_seniority = before == Phase::returning && report.seniority != 0;
    island->view.seniority = keeps_seniority ? report.seniority : ++seniority;
    if (!report.active && !island->excused_until)
      roster.log(EventKind::joined, island->name() + " joined");
  }
}

void update_views(Roster& roster) {
  for (IslandRecord& island : roster.islands) {
    const bool uses_state = island.view.role != Role::idle && roster.state.id != 0;
    island.view.founder = island.view.founder && island.pending(OpKind::join);
    island.view.behind = uses_state && island.report().state.id != roster.state.id;
    island.view.layout = uses_state ? island.layout : 0;
  }
}

// Calls go ahead without islands that have reached the next round. They also go without a newcomer,
// or an island in a call that yields, whose call is not the one that the others make.
void choose_participants(Roster& roster) {
  const Islands callers = roster.select(
      [](const IslandRecord& island) { return island.active() && island.pending(OpKind::call); });
  const auto lead = std::ranges::min_element(callers, {}, [](const IslandRecord* island) {
    return std::tuple(island->report().operation->yields, is_newcomer(island->phase()),
                      island->view.seniority);
  });
  const Operation* call = lead == callers.end() ? nullptr : &*(*lead)->report().operation;
  for (IslandRecord& island : roster.islands) {
    const auto& own = island.report().operation;
    const bool sits_out =
        call != nullptr && own &&
        (own->kind != OpKind::call ||
         ((is_newcomer(island.phase()) || own->yields) && own->signature != call->signature));
    // zeroband's own first call hands out buffers, which founders that still fetch need too.
    const bool needs_it = sits_out && island.view.founder && call->yields;
    island.view.taking_part = island.active() && (!sits_out || needs_it);
  }
}

// An owner exchanges data with every participant. Its paths are best neither relayed nor slow.
bool has_good_paths(const IslandRecord& island, const Islands& participants, Time now) {
  const auto is_relayed_to_one = [&](const Route& route) {
    return !route.relay.empty() &&
           std::ranges::any_of(participants, [&](const IslandRecord* other) {
             return other->profile.id == route.island;
           });
  };
  return now >= island.slow_path_until && unlinked_from(island, participants).empty() &&
         std::ranges::none_of(island.report().routes, is_relayed_to_one);
}

void assign_shares(Roster& roster, const Islands& earlier_participants, Time now) {
  const Islands participants = roster.participants();
  const auto is_good = [&](const IslandRecord* island) {
    return has_good_paths(*island, participants, now);
  };
  const bool choosy = participants.size() > 2 && std::ranges::any_of(participants, is_good);
  std::vector<Uplink> uplinks;
  std::vector<double> current;
  bool same = participants == earlier_participants;
  for (IslandRecord* island : participants) {
    const bool may_own = choosy ? is_good(island) : unlinked_from(*island, participants).empty();
    same = same && may_own == island->may_own;
    island->may_own = may_own;
    uplinks.push_back({may_own, island->report().metrics.bytes_per_second});
    current.push_back(island->view.share);
  }
  if (std::ranges::none_of(uplinks, &Uplink::may_own)) {
    // The island that linked them sits this call out. Nothing runs until it is back or they leave.
    for (IslandRecord* island : participants) {
      island->view.blocked = no_link_to(unlinked_from(*island, participants));
    }
    for (Uplink& uplink : uplinks) uplink.may_own = true;
  }
  // Two islands send the same bytes whatever their shares are.
  if (same && (participants.size() < 3 || roster.any(&IslandRecord::waits_for_others))) return;
  const auto shares = balance_shares(uplinks);
  if (same && slowest_time(uplinks, current) < kWorthwhileSpeedup * slowest_time(uplinks, shares)) {
    return;
  }
  for (IslandRecord& island : roster.islands) island.view.share = 0;
  for (size_t i = 0; i < participants.size(); ++i) participants[i]->view.share = shares[i];
}

}  // namespace

void decide_participation(Roster& roster, Time now) {
  for (IslandRecord& island : roster.islands) {
    island.view.blocked = {};
    island.view.patient = false;
  }
  if (!roster.started && !try_to_start(roster)) return;
  const Islands earlier_participants = roster.participants();
  update_phases(roster, now);
  update_views(roster);
  choose_participants(roster);
  assign_shares(roster, earlier_participants, now);
  explain_blocks(roster, now);
}

bool follows_the_others(const Roster& roster, const IslandRecord& island) {
  const auto leads = [&](const IslandRecord& each) {
    return each.waits_for_others() && each.view.taking_part && roster.holds(each);
  };
  if (island.phase() != Phase::active || !leads(island)) return false;
  if (!island.report().live && roster.state.id != 0) return false;
  const Operation& own = *island.report().operation;
  const auto differs = [&](const IslandRecord& other) {
    const auto& theirs = other.report().operation;
    return other.active() && theirs &&
           std::tie(theirs->kind, theirs->signature, theirs->yields) !=
               std::tie(own.kind, own.signature, own.yields);
  };
  return (own.kind == OpKind::call || roster.state.id != 0) && !roster.any(differs) &&
         roster.any([&](const IslandRecord& other) { return &other != &island && leads(other); });
}

}  // namespace zeroband
