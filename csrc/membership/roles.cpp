// Who is active, who takes part in the next operation, and who owns which share of it.
#include <map>
#include <set>

#include "membership/group.h"
#include "plan/slices.h"

namespace zeroband {
namespace {

// A change of slices restarts operations that have just begun, so it must be worth that.
constexpr double kWorthwhileSpeedup = 1.1;

bool drives(const Seat& seat) {
  return seat.active() && !seat.fresh && seat.report.operation && !seat.pending(OpKind::join);
}

bool absent(const Seat& seat) { return seat.active() && (!seat.report.operation || seat.entering); }

// Both ends must say so: a frozen island is not heard by anyone, and is not their fault.
bool cut_off(const Seat& a, const Seat& b) {
  const auto blames = [](const Seat& from, const Seat& to) {
    return std::ranges::find(from.report.unreachable, to.profile.id) !=
           from.report.unreachable.end();
  };
  return blames(a, b) && blames(b, a);
}

std::vector<Seat*> cut_off_from(const Seat& seat, const std::vector<Seat*>& others) {
  std::vector<Seat*> found;
  if (seat.report.unreachable.empty()) return found;
  std::ranges::copy_if(others, std::back_inserter(found),
                       [&](const Seat* other) { return cut_off(seat, *other); });
  return found;
}

std::string no_link_to(const std::vector<Seat*>& seats) {
  std::vector<std::string> named;
  for (const Seat* seat : seats) {
    const std::string& address = seat->profile.addresses.front();
    named.push_back(seat->name() + " (" + (address.empty() ? "dials out only" : address) + ")");
  }
  return "a link to " + list_of(named) +
         ": neither side can connect to the other; check firewalls, ZEROBAND_PORT and "
         "ZEROBAND_ADVERTISE";
}

std::string too_few(const Group& group, const std::vector<Seat*>& present) {
  return "more islands: ZEROBAND_MIN_ISLANDS is " + std::to_string(group.min_islands()) +
         " and the run has " + (present.empty() ? "none" : "only " + names_of(present)) + " ready";
}

void drop_late(Group& group, Time now) {
  const bool overdue = std::ranges::any_of(group.seats, [&](const Seat& seat) {
    return drives(seat) && now - seat.operation_since > Time(seat.profile.round_timeout_ms);
  });
  if (!overdue) return;
  for (Seat* seat : group.select(absent)) {
    seat->place.role = Role::idle;
    seat->distrusted = true;
    group.reasons.push_back(seat->name() + " is later than ZEROBAND_ROUND_TIMEOUT: going on " +
                            "without it");
  }
}

Role next_role(const Group& group, Seat& seat, bool busy, bool layout_in_use) {
  const bool holds = group.holds(seat);
  if (holds) seat.entering = false;
  if (group.state.id != 0 && seat.model != group.state.model) return Role::idle;
  if (group.ahead(seat) || (group.state.revising && !holds)) return Role::idle;
  if (seat.active() && (holds || seat.entering)) return Role::active;
  seat.entering = false;
  if (holds && seat.returning) return Role::active;
  if (!seat.report.operation || (!holds && seat.pending(OpKind::call))) return Role::idle;
  if (holds && seat.report.live && seat.report.state.id == group.state.id &&
      !seat.pending(OpKind::join)) {
    return Role::active;  // Its work is still good: worth restarting an operation for.
  }
  if (busy) return layout_in_use ? Role::joining : Role::idle;
  const bool ready = holds || seat.place.founder || seat.profile.pause_for_joins ||
                     (seat.report.warm && !seat.distrusted);
  seat.entering = ready && !holds;
  return ready ? Role::active : Role::joining;
}

// Two hops need one island that reaches all others. Leave islands out until there is one.
void ensure_owner(std::vector<Seat*>& active) {
  while (!active.empty()) {
    std::map<Seat*, std::vector<Seat*>> broken;
    for (Seat* seat : active) {
      broken[seat] = cut_off_from(*seat, active);
      if (broken[seat].empty()) return;
    }
    Seat* worst = std::ranges::max(active, {}, [&](Seat* seat) {
      return std::tuple(seat->entering, !seat->active(), broken[seat].size(), seat->place.seniority,
                        seat->name());
    });
    worst->place.blocked = no_link_to(broken[worst]);
    worst->place.role = Role::joining;
    worst->entering = false;
    std::erase(active, worst);
  }
}

void admit(Group& group) {
  const bool busy = std::ranges::any_of(
      group.seats, [&](const Seat& seat) { return drives(seat) && group.holds(seat); });
  std::set<Id> layouts;
  uint64_t seniority = 0;
  for (const Seat& seat : group.seats) {
    if (seat.place.role != Role::idle) layouts.insert(seat.place.layout);
    seniority = std::max({seniority, seat.place.seniority, seat.report.seniority});
  }
  std::vector<Seat*> active;
  for (Seat& seat : group.seats) {
    const Role role =
        next_role(group, seat, busy, group.state.id == 0 || layouts.contains(seat.layout));
    if (role == Role::active) {
      active.push_back(&seat);
    } else {
      seat.place.role = role;
    }
  }
  ensure_owner(active);
  std::ranges::sort(active, {}, &Seat::name);
  for (Seat* seat : active) {
    if (seat->place.founder) seat->fresh = false;
    seat->let_in = seat->let_in || (group.state.id != 0 && group.holds(*seat));
    if (seat->active()) continue;
    const bool kept = seat->returning && seat->report.seniority != 0;
    seat->place.role = Role::active;
    seat->place.seniority = kept ? seat->report.seniority : ++seniority;
    const bool in_step = seat->report.live && seat->report.state.id == group.state.id;
    seat->fresh = !seat->returning && !seat->place.founder && !in_step;
    if (!seat->report.active) group.reasons.push_back(seat->name() + " joined");
  }
}

void describe_places(Group& group) {
  for (Seat& seat : group.seats) {
    seat.returning = false;
    if (!seat.pending(OpKind::join)) seat.place.founder = false;
    seat.place.behind = seat.place.role != Role::idle && group.state.id != 0 &&
                        seat.report.state.id != group.state.id;
    seat.place.layout = seat.place.role != Role::idle && group.state.id != 0 ? seat.layout : 0;
  }
}

// Calls go ahead without islands that have reached the next round. They also go without a newcomer,
// or an island in a call that yields, whose call is not the one that the others make.
void choose_participants(Group& group) {
  const auto callers =
      group.select([](const Seat& seat) { return seat.active() && seat.pending(OpKind::call); });
  const auto lead = std::ranges::min_element(callers, {}, [](const Seat* seat) {
    return std::tuple(seat->report.operation->yields, seat->fresh, seat->place.seniority);
  });
  for (Seat& seat : group.seats) {
    const auto& operation = seat.report.operation;
    const bool sits_out = lead != callers.end() && operation &&
                          (operation->kind != OpKind::call ||
                           ((seat.fresh || operation->yields) &&
                            operation->signature != (*lead)->report.operation->signature));
    // zeroband's own first call hands out buffers, which founders that still fetch need too.
    const bool awaited = sits_out && seat.place.founder && (*lead)->report.operation->yields;
    seat.place.taking_part = seat.active() && (!sits_out || awaited);
  }
}

void assign_shares(Group& group, const std::vector<Seat*>& before) {
  const auto participants = group.participants();
  std::vector<Uplink> uplinks;
  std::vector<double> current;
  bool same = participants == before;
  for (Seat* seat : participants) {
    const bool may_own = cut_off_from(*seat, participants).empty();
    same = same && may_own == seat->may_own;
    seat->may_own = may_own;
    uplinks.push_back({may_own, seat->report.figures.bytes_per_second});
    current.push_back(seat->place.share);
  }
  if (std::ranges::none_of(uplinks, &Uplink::may_own)) {
    // The island that linked them sits this call out. Nothing runs until it is back or they leave.
    for (Seat* seat : participants) {
      seat->place.blocked = no_link_to(cut_off_from(*seat, participants));
    }
    for (Uplink& uplink : uplinks) uplink.may_own = true;
  }
  if (same && (participants.size() < 3 || std::ranges::any_of(group.seats, drives))) return;
  const auto shares = balance_shares(uplinks);
  if (same && slowest_time(uplinks, current) < kWorthwhileSpeedup * slowest_time(uplinks, shares)) {
    return;
  }
  for (Seat& seat : group.seats) seat.place.share = 0;
  for (size_t i = 0; i < participants.size(); ++i) participants[i]->place.share = shares[i];
}

void explain_blocks(Group& group) {
  const auto active = group.select([](const Seat& seat) { return seat.active(); });
  const bool busy = std::ranges::any_of(group.seats, drives);
  for (Seat& seat : group.seats) {
    std::string& blocked = seat.place.blocked;
    if (!seat.report.operation || !blocked.empty()) continue;
    if (group.state.id == 0 && !seat.pending(OpKind::call)) {
      blocked = too_few(group, group.select([](const Seat& s) { return s.pending(OpKind::join); }));
    } else if (seat.offer && group.state.id != 0 &&
               (seat.model != group.state.model || group.ahead(seat))) {
      blocked = names_of(active) + " to train the same parameters as this island";
    } else if (!seat.active()) {
      const auto broken = cut_off_from(seat, active);
      if (!broken.empty() && broken.size() == active.size()) blocked = no_link_to(broken);
    } else if (seat.fresh && !seat.entering && !(busy && seat.place.taking_part)) {
      const auto others = group.select([&](const Seat& s) { return s.active() && !s.fresh; });
      if (!others.empty()) {
        blocked = names_of(others) + " to reach " +
                  (seat.pending(OpKind::call) ? "the same call" : "the next round");
      }
    }
  }
}

}  // namespace

void assign_roles(Group& group, Time now) {
  for (Seat& seat : group.seats) seat.place.blocked.clear();
  if (!group.started) {
    const auto ready = group.select([](const Seat& seat) { return seat.report.wants_in; });
    const bool resumed = std::ranges::any_of(
        ready, [](const Seat* seat) { return seat->report.active || seat->report.live; });
    if (!resumed && ready.size() < group.min_islands()) {
      for (Seat* seat : ready) seat->place.blocked = too_few(group, ready);
      return;
    }
    group.started = true;
    for (Seat* seat : ready) seat->returning = seat->returning || !resumed;
  }
  const auto before = group.participants();
  drop_late(group, now);
  admit(group);
  describe_places(group);
  choose_participants(group);
  assign_shares(group, before);
  explain_blocks(group);
}

std::string whom_awaited(Group& group) {
  const auto drivers = group.select(drives);
  if (drivers.empty()) return "";
  const std::string what = drivers.front()->pending(OpKind::call)
                               ? "the call " + drivers.front()->report.operation->signature
                               : "round " + std::to_string(group.state.round + 1);
  if (const auto late = group.select(absent); !late.empty()) {
    return names_of(late) + " to reach " + what;
  }
  const auto moving =
      group.select([](const Seat& seat) { return seat.place.taking_part && !seat.report.vote; });
  return moving.empty() ? "" : names_of(moving) + " to finish the transfer for " + what;
}

}  // namespace zeroband
