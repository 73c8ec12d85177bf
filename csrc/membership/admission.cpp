// Who belongs to the run, and whose state it goes on from.
#include <set>

#include "membership/group.h"

namespace zeroband {
namespace {

bool established(const Seat& seat) { return seat.report.live || seat.report.active; }

// The island that the others must agree with: a running one before a newcomer, then the earliest.
template <class Earlier>
const Seat* reference_of(const std::vector<Seat*>& seats, Earlier earlier) {
  const auto best = std::ranges::min_element(seats, [&](const Seat* a, const Seat* b) {
    if (a->report.live != b->report.live) return a->report.live;
    if (a->report.live) return outranks(a->report.state, b->report.state);
    return earlier(*a, *b);
  });
  return best == seats.end() ? nullptr : *best;
}

std::string settings_difference(const Profile& newcomer, const Profile& run) {
  for (const Setting& theirs : run.settings) {
    const auto ours = std::ranges::find(newcomer.settings, theirs.name, &Setting::name);
    const std::string value = ours == newcomer.settings.end() ? "unset" : ours->value;
    if (value != theirs.value) {
      return theirs.name + " is " + value + " here and " + theirs.value + " in the run";
    }
  }
  return "";
}

void screen_settings(Group& group) {
  const Seat* reference =
      reference_of(group.select([](const Seat&) { return true; }),
                   [](const Seat& a, const Seat& b) { return established(a) && !established(b); });
  for (Seat& seat : group.seats) {
    if (seat.refusal.empty()) seat.refusal = settings_difference(seat.profile, reference->profile);
  }
}

void screen_models(Group& group) {
  const auto offering =
      group.select([](const Seat& seat) { return seat.offer && seat.refusal.empty(); });
  const auto holder = std::ranges::find_if(
      offering, [&](const Seat* seat) { return group.state.id != 0 && group.holds(*seat); });
  const Seat* reference =
      holder != offering.end() ? *holder : reference_of(offering, [](const Seat& a, const Seat& b) {
        return std::pair(b.report.state.work, a.offered_at) <
               std::pair(a.report.state.work, b.offered_at);
      });
  if (reference == nullptr) return;
  // A holder that has only just fetched the state still reports its earlier one.
  const Lineage& run = holder != offering.end() ? group.state : reference->report.state;
  if (run.revising) return;
  for (Seat* seat : offering) {
    const Lineage& own = seat->report.state;
    const bool member = seat->report.live || seat->let_in;
    if (seat->model == reference->model) {
      if (!member && holder != offering.end() && own.work > 0 &&
          own.history != group.state.history) {
        seat->refusal =
            "its checkpoint comes from a history unrelated to this run's; start it without the "
            "checkpoint, or give it another ZEROBAND_RUN";
      }
      continue;
    }
    const bool asks = seat->pending(OpKind::join) || seat->pending(OpKind::round);
    // A member with more work, from the other side of a split, is about to bring its own model.
    if (!asks || group.ahead(*seat) || (member && own.work > run.work)) continue;
    // A correction names the group's state, so a running island waits until that is chosen.
    if (seat->report.live && holder == offering.end()) continue;
    if (seat->offer->adaptable) {
      seat->correction = reference->offer->model;
    } else {
      seat->refusal =
          "its model differs: " + first_difference(seat->offer->model, reference->offer->model);
    }
  }
}

// A revision goes on without an island that was left behind as late while it was being agreed.
bool is_held(const Group& group) {
  const bool revised = group.state.revising && std::ranges::any_of(group.seats, [&](const Seat& s) {
                         return group.ahead(s);
                       });
  return group.state.id != 0 && std::ranges::any_of(group.seats, [&](const Seat& seat) {
           return group.holds(seat) && (!revised || seat.active() || seat.returning);
         });
}

std::string describe(const Lineage& state) {
  return "round " + std::to_string(state.round) + ", " + std::to_string(state.work) +
         " island-steps";
}

}  // namespace

void screen(Group& group) {
  screen_settings(group);
  screen_models(group);
}

const Seat* settle_state(Group& group, Id random) {
  const Lineage before = group.state;
  const bool held = is_held(group);
  const auto offering = group.select([](const Seat& seat) {
    return seat.report.state.id != 0 && (seat.report.live || seat.pending(OpKind::join));
  });
  const bool may_start = offering.size() >= group.min_islands() ||
                         std::ranges::any_of(offering, [](Seat* s) { return s->report.live; });
  const Seat* best = nullptr;
  for (const Seat* seat : offering) {
    const Lineage& own = seat->report.state;
    // Only more work interrupts a revision, or two groups could keep undoing each other's.
    const bool may_tie = own.model == before.model && !group.ahead(*seat) && !before.revising;
    const bool challenges = own.id != before.id && outranks(own, before) &&
                            (seat->report.live || own.history == before.history) &&
                            (own.work > before.work || may_tie);
    // Beside a live state, a checkpoint counts only if it continues the same history.
    const bool foreign = !seat->report.live && std::ranges::any_of(offering, [&](Seat* other) {
      return other->report.live && other->report.state.history != own.history;
    });
    if ((held ? challenges : may_start && !foreign) &&
        (best == nullptr || outranks(own, best->report.state))) {
      best = seat;
    }
  }
  if (best == nullptr) {
    if (!held && before.id != 0) {
      group.reasons.push_back("no island is left that holds the state of " + describe(before));
      group.state = {};
    }
    return nullptr;
  }

  group.state = best->report.state;
  if (group.state.history == 0) group.state.history = random;
  const bool founding = !held && best->pending(OpKind::join);
  for (Seat& seat : group.seats) {
    seat.entering = false;
    seat.place.founder = founding && seat.pending(OpKind::join) && seat.model == group.state.model;
  }
  if (held) {
    group.reasons.push_back("most work wins: the state of " + best->name() + " (" +
                            describe(group.state) + ") replaces that of " + describe(before));
  } else if (founding) {
    group.reasons.push_back("starting from the weights of " + best->name() + " (" +
                            describe(group.state) + ")");
  }
  return best;
}

void assign_indices(Group& group) {
  // Indices in use for training come first, then those from checkpoints, then mere wishes.
  auto seats = group.select([](const Seat&) { return true; });
  std::ranges::stable_sort(seats, std::greater<>(), [](const Seat* seat) {
    return std::tuple(seat->report.live, seat->report.index_firm, seat->has_view);
  });
  std::set<int32_t> taken;
  std::vector<Seat*> unplaced;
  for (Seat* seat : seats) {
    // Other reports only echo a view, perhaps an old one.
    const bool claims = !seat->has_view || (seat->report.index_firm && !seat->report.live);
    const int32_t wish = claims ? seat->report.index : seat->place.index;
    group.next_index = std::max({group.next_index, seat->report.next_index, wish + 1});
    if (wish >= 0 && taken.insert(wish).second) {
      seat->place.index = wish;
    } else {
      unplaced.push_back(seat);
    }
  }
  for (Seat* seat : unplaced) {
    if (seat->place.index < 0 || !taken.insert(seat->place.index).second) {
      seat->place.index = group.next_index++;
    }
  }
}

}  // namespace zeroband
