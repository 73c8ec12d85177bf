// An island's phase at its coordinator. next_phase() is the only function that decides one.
//
// The usual way in is connected -> syncing -> entering -> admitted -> active.
#pragma once

#include <variant>

#include "protocol/view.h"

namespace zeroband {

enum class Phase : uint8_t {
  // Role::idle. The run goes on without the island.
  connected,  // It has asked for nothing yet, or what it asks for cannot begin yet.
  returning,  // It was active under its last coordinator, or is one of those that start the run.

  // Role::joining. It fetches the state while the run goes on.
  // So is an excused island, for which the others thus keep their links and their updates.
  syncing,  // It may enter once it lacks at most one round's update.

  // Role::active. The next operation waits for the island.
  entering,    // A newcomer that fetches the last of the state.
  admitted,    // A newcomer that holds the state.
  reentering,  // Like `entering`, but no newcomer: a founder, or one whose state was replaced.
  active,      // It holds the state and is in step with the run.
};

// The transitions, one for each of these events.

// Enough islands want in, and this is one of them: connected -> returning.
struct RunStarted {};

// The others have waited too long for it, or for its link: any active phase -> connected.
struct Overdue {};

// The run has changed to another state, so the next Review must decide afresh whether to wait for
// this island's download: entering -> admitted, reentering -> active.
struct StateReplaced {};

// The coordinator has ended the island's operation, so it is no longer new:
// entering -> reentering, admitted -> active.
struct OperationEnded {};

// The coordinator looks at the island's report. The first line that applies gives the next phase:
//
//   it is not eligible                                      idle
//   it is active, and holds the state or is entering        active
//   it is returning and holds the state                     active
//   it has no operation, or a call and not the state        idle; joining if it is excused
//   it is in step, and in a round or a call                 active
//   its layout is new, and the run is busy or a download    idle
//     is under way
//   the run is busy                                         joining
//   it holds the state, or the run may wait for the rest    active
//   otherwise                                               joining
//
// These are roles. An island that is made active is entering or reentering until it holds the
// state, unless it is cut off, which leaves it joining.
struct Review {
  bool eligible = false;       // It trains the run's model, and no revision stands in its way.
  bool holds = false;          // It has the run's state, as its own or as a complete download.
  bool in_step = false;        // It has been training on the run's state.
  bool founder = false;        // It starts training with the others, not after a round.
  bool joins = false;          // Its operation is a join,
  bool in_round = false;       // a round,
  bool calls = false;          // or a call.
  bool adopted = false;        // It has taken the run's state within that operation.
  bool caught_up = false;      // It lacks only the latest round's update.
  bool pauses_run = false;     // The state can be sent to it only while the run stands still.
  bool run_busy = false;       // An operation is under way, which admitting it would restart.
  bool run_donates = false;    // Another island's download is under way.
  bool layout_in_use = false;  // A new layout would change the tiling under either.
  bool cut_off = false;        // With it, no active island would have a link to all the others.
  bool excused = false;        // Rounds go on without it, and its steps are to count later.
};

using PhaseEvent = std::variant<RunStarted, Overdue, StateReplaced, OperationEnded, Review>;

Phase next_phase(Phase phase, const PhaseEvent& event);

constexpr Role role_of(Phase phase) {
  if (phase >= Phase::entering) return Role::active;
  return phase >= Phase::syncing ? Role::joining : Role::idle;
}

constexpr bool is_active(Phase phase) { return role_of(phase) == Role::active; }

constexpr bool is_entering(Phase phase) {
  return phase == Phase::entering || phase == Phase::reentering;
}

// A newcomer arrives at any point between two rounds. So its wait starts no round timeout for the
// others, and its calls need not match theirs.
constexpr bool is_newcomer(Phase phase) {
  return phase == Phase::entering || phase == Phase::admitted;
}

}  // namespace zeroband
