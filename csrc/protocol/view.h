// The coordinator's description of the run, which every rank of every island gets.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/digest.h"
#include "layout/layout.h"
#include "protocol/events.h"
#include "protocol/frames.h"
#include "protocol/orders.h"
#include "protocol/state_version.h"

namespace zeroband {

// As much of an island's phase (membership/phase.h) as other islands need.
BOOST_DEFINE_ENUM_CLASS(Role, idle, joining, active)

struct IslandView {
  Id id = 0;
  std::string name;
  std::vector<std::string> addresses;
  Role role = Role::idle;
  bool taking_part = false;  // In the next operation.
  bool behind = false;       // It needs the run's state.
  bool founder = false;      // It starts training with the others, not after a round.
  bool accepts = false;      // Another island has dialled it.
  int32_t index = -1;
  uint64_t seniority = 0;  // Lower is longer-serving.
  Id layout = 0;
  double share = 0;  // Of the chunks, which it sums.
  double scale = 1;  // For its pseudo-gradient in this round.
  std::string traits;
  Reason blocked;        // What it waits for, if only a change elsewhere can help.
  bool patient = false;  // That wait may go on for as long as the run makes progress.
  bool exports = false;  // Its ranks are to be found at the relays, by `zeroband export`.

  [[nodiscard]] bool can_donate() const { return role == Role::active && !behind; }
  bool operator==(const IslandView&) const = default;
};
ZEROBAND_RECORD(IslandView, id, name, addresses, role, taking_part, behind, founder, accepts, index,
                seniority, layout, share, scale, traits, blocked, patient, exports)

// Enough about a coordinator to say which of two should give way.
struct CoordinatorInfo {
  Id id = 0;
  std::string name;
  std::string address;
  bool standalone = false;
  bool accepts = false;
  uint32_t islands = 0;
};
ZEROBAND_RECORD(CoordinatorInfo, id, name, address, standalone, accepts, islands)

struct View {
  uint64_t serial = 0;
  CoordinatorInfo coordinator;
  uint16_t protocol = 0;  // The version in force.
  bool started = false;
  // Rises whenever anything changes that shapes an all-reduce, and across coordinators too.
  uint64_t attempt = 0;
  uint64_t sequence = 0;  // Commits so far under this attempt.
  uint32_t turn = 0;      // Concurrent calls so far, committed or failed, beside this operation.
  Id salt = 0;            // Keeps the ballots of two coordinators apart.
  StateVersion state;
  std::vector<IslandView> islands;  // Longest-serving first.
  std::vector<Id> layout_ids;
  std::vector<Layout> layouts;  // Those of layout_ids; left out while they stay the same.
  int32_t next_index = 0;
  std::vector<Event> events;  // Since the last view.
  StateVersion ended;         // The final model's state, remembered after its holders have left.
  Orders orders;

  [[nodiscard]] const IslandView* find(Id island) const {
    const auto found = std::ranges::find(islands, island, &IslandView::id);
    return found == islands.end() ? nullptr : &*found;
  }
  [[nodiscard]] Id ballot() const { return mix(mix(salt, attempt), sequence); }
  [[nodiscard]] Id concurrent_ballot() const { return mix(ballot(), turn); }
  // Islands count commits themselves, so the next operation needs no new view.
  void count_commit(const StateVersion& committed) {
    state = committed;
    sequence += 1;
    turn = 0;
  }
};
ZEROBAND_RECORD(View, serial, coordinator, protocol, started, attempt, sequence, turn, salt, state,
                islands, layout_ids, layouts, next_index, events, ended, orders)
ZEROBAND_TAG(View, "view")

}  // namespace zeroband
