// What an island asks of the run, and how that ends.
//
// An operation is a join, a round, or a call on the global group. Rounds and calls are all-reduces.
// Each try at one has a ballot; islands vote on it once they hold its result, and the coordinator
// commits it with an Outcome.
//
// A revision changes which tensors the run shares. A round in which any island asks for one commits
// without moving anything, and leaves the state `revising`. Each of its participants then offers
// the new model under a higher revision, and the run goes on from those offers. Any other island
// is answered with the run's model, and offers that instead.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "layout/layout.h"
#include "protocol/events.h"
#include "protocol/state_version.h"

namespace zeroband {

BOOST_DEFINE_ENUM_CLASS(OpKind, join, round, call)

struct Operation {
  OpKind kind = OpKind::join;
  std::string signature;  // Calls pair only with calls of the same signature.
  uint64_t weight = 0;    // In the mean: steps behind a round, or ranks behind a call.
  uint64_t steps = 0;     // Steps that no earlier round has counted as work.
  std::string note;       // Passed on to every island, unread. See protocol/notes.h.
  // A round asks for a revision in its place; a join waits for the run to reach its next model.
  bool revises = false;
  uint64_t total = 0;  // The step at which this island's training ends; 0 if unknown.
  // Rounds to the final model, this one included; 0 until `total` is reached.
  uint32_t closing = 0;
  double pace = 0;      // Seconds a step; 0 if it is not measured.
  bool yields = false;  // A call of zeroband's own, which lets the script's calls go first.
  bool operator==(const Operation&) const = default;
};
ZEROBAND_RECORD(Operation, kind, signature, weight, steps, note, revises, total, closing, pace,
                yields)

// Every rank of the island holds the whole result of this ballot.
struct Vote {
  Id ballot = 0;
  Id digest = 0;  // Of the state that the round started from; 0 abstains.
  double norm = 0;
  bool finite = true;
  bool damaged = false;  // Its state has changed since it was sealed, or its replicas differ.
  bool operator==(const Vote&) const = default;
};
ZEROBAND_RECORD(Vote, ballot, digest, norm, finite, damaged)

// One island's part in a commit. The last four fields are its operation's.
struct Contributor {
  Id id = 0;
  std::string name;
  uint32_t ranks = 0;
  uint64_t weight = 0;
  double scale = 1;  // 0 if left out as non-finite; between 0 and 1 if clipped.
  double norm = 0;
  std::string note;
  uint64_t total = 0;
  uint32_t closing = 0;
  double pace = 0;
};
ZEROBAND_RECORD(Contributor, id, name, ranks, weight, scale, norm, note, total, closing, pace)

struct Outcome {
  uint64_t serial = 0;
  Id ballot = 0;  // 0 if nothing was exchanged.
  Reason error;
  StateVersion state;
  std::vector<Contributor> contributors;  // Longest-serving first.
  std::optional<Model> model;  // If set, the operation did not run: the run has this other model.
  uint32_t calls_beside = 0;   // The most that any contributor has made beside this round.

  [[nodiscard]] const Contributor* find(Id island) const {
    const auto found = std::ranges::find(contributors, island, &Contributor::id);
    return found == contributors.end() ? nullptr : &*found;
  }
  [[nodiscard]] bool has_weight() const {
    return std::ranges::any_of(contributors, &Contributor::weight);
  }
};
ZEROBAND_RECORD(Outcome, serial, ballot, error, state, contributors, model, calls_beside)

}  // namespace zeroband
