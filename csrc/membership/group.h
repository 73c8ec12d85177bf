// A coordinator's picture of its islands, and the decisions that it draws from that picture.
// Each decision looks only at the present, so reports alone can rebuild everything.
#pragma once

#include <algorithm>
#include <list>
#include <string>
#include <tuple>
#include <vector>

#include "membership/messages.h"

namespace zeroband {

using ConnectionId = uint64_t;

struct Seat {
  ConnectionId connection = 0;
  Profile profile;
  std::optional<Offer> offer;
  Id model = 0;
  Id layout = 0;
  uint64_t offered_at = 0;  // Orders offers: the earlier one defines a new run's model.
  Report report;
  std::vector<Peer> peers;
  Place place;

  Time heard{};
  Time pinged{};
  Time operation_since{};
  uint64_t must_see = 0;  // Reports from before this serial describe an operation that has ended.
  std::vector<Id> layouts_sent;
  bool has_view = false;

  bool returning = false;   // It was active under its previous coordinator.
  bool entering = false;    // Active already, while it fetches the last of the state.
  bool fresh = false;       // It has committed nothing here, so nobody is late on its account.
  bool distrusted = false;  // It has been late: it is admitted only with the whole state.
  bool let_in = false;  // Told to train on the group's state, though it may not have said so yet.
  bool may_own = false;
  std::string refusal;
  std::optional<Model> correction;  // The run's model, which the island is to offer instead.

  [[nodiscard]] bool pending(OpKind kind) const {
    return report.operation && report.operation->kind == kind;
  }
  [[nodiscard]] bool active() const { return place.role == Role::active; }
  [[nodiscard]] const std::string& name() const { return profile.name; }
};

struct Group {
  std::list<Seat> seats;  // In order of arrival.
  Lineage state;
  Lineage ended;
  bool started = false;
  int32_t next_index = 0;
  std::vector<std::string> reasons;  // For the decisions since the last view.

  [[nodiscard]] bool holds(const Seat& seat) const {
    // A newcomer has no use for a state that is being revised.
    const bool fetched = seat.report.fetched == state.id && !state.revising;
    return state.id == 0 ||
           (seat.model == state.model && (seat.report.state.id == state.id || fetched));
  }
  // It offers the next revision, and waits for the holders of the present state to do so too.
  // If they have trained on without it, they know nothing of its revision, and it must follow them.
  [[nodiscard]] bool ahead(const Seat& seat) const {
    return state.id != 0 && seat.report.live && seat.pending(OpKind::join) &&
           seat.report.state.revision > state.revision &&
           (seat.report.state.work >= state.work || seat.report.operation->revises);
  }
  [[nodiscard]] uint32_t min_islands() const;

  template <class Predicate>
  std::vector<Seat*> select(Predicate chosen) {
    std::vector<Seat*> found;
    for (Seat& seat : seats) {
      if (chosen(seat)) found.push_back(&seat);
    }
    return found;
  }
  std::vector<Seat*> participants();  // Longest-serving first.
};

std::string names_of(const std::vector<Seat*>& seats);

// admission.cpp

// Sets `refusal` or `correction` on islands whose settings, model or history are not the run's.
void screen(Group& group);
// Chooses the group's state. Returns the seat that it came from, if it changed.
const Seat* settle_state(Group& group, Id random);
void assign_indices(Group& group);

// roles.cpp

// Decides who is active, who takes part in the next operation, and who owns which share.
void assign_roles(Group& group, Time now);
// In words, whom the group is waiting for; empty if nobody.
std::string whom_awaited(Group& group);

// verdict.cpp

// A description of how the participants' calls disagree; empty if they do not.
std::string call_mismatch(const std::vector<Seat*>& participants);
// The voters whose state differs from the majority's.
std::vector<Seat*> digest_minority(const std::vector<Seat*>& voters);
// Leaves out non-finite pseudo-gradients and clips outliers. True if the round must be redone.
bool rescale(const std::vector<Seat*>& voters, std::vector<std::string>& reasons);
Outcome conclude(const std::vector<Seat*>& voters, const Lineage& before, Id ballot);

}  // namespace zeroband
