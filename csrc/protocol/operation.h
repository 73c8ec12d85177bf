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
  double pace = 0;       // Seconds a step; 0 if it is not measured.
  bool yields = false;   // A call of zeroband's own, which lets the script's calls go first.
  bool excuses = false;  // Such a call that, in a tuned run, may go on without a late island.

  // Of a round in a tuned run.
  uint64_t undiscounted = 0;  // The steps behind it, if `weight` is less because they are stale.
  uint64_t position = 0;      // The step of the run that the island has reached.
  uint64_t own_steps = 0;     // The steps that its script has taken,
  uint64_t joined_at = 0;     // and those of the run before that.
  double host_seconds = 0;    // What its previous round took from the training thread.
  bool syncs = false;         // The script waits in sync().
  // The run's step after the first round of that sync(). The island's own count may be stale.
  std::optional<uint64_t> synced_at;
  bool in_lockstep = false;  // The script makes calls, so all islands must take the same steps.

  // Where the script would be, had it been in the run from its start.
  [[nodiscard]] uint64_t script_step() const { return joined_at + own_steps; }
  // The script stands still until all islands have the same weights.
  [[nodiscard]] bool gathers() const { return syncs || closing > 0; }
  bool operator==(const Operation&) const = default;
};
ZEROBAND_RECORD(Operation, kind, signature, weight, steps, note, revises, total, closing, pace,
                yields, excuses, undiscounted, position, own_steps, joined_at, host_seconds, syncs,
                synced_at, in_lockstep)

// What the tuner needs to know of an all-reduce. Those of an island's ranks add up.
struct Sums {
  uint64_t values = 0;
  double mean_squares = 0;   // Of the means that it has worked out, before they were encoded.
  double codec_squares = 0;  // What the codec has added to the squares of its contribution.

  Sums& operator+=(const Sums& other) {
    values += other.values;
    mean_squares += other.mean_squares;
    codec_squares += other.codec_squares;
    return *this;
  }
  bool operator==(const Sums&) const = default;
};
ZEROBAND_RECORD(Sums, values, mean_squares, codec_squares)

// Every rank of the island holds the whole result of this ballot.
struct Vote {
  Id ballot = 0;
  Id digest = 0;  // Of the state that the round started from; 0 abstains.
  double norm = 0;
  bool finite = true;
  bool damaged = false;  // Its state has changed since it was sealed, or its replicas differ.
  Sums sums;
  uint32_t age_ms =
      0;  // Since the island came to the round. Its data can delay the report of that.
  bool operator==(const Vote&) const = default;
};
ZEROBAND_RECORD(Vote, ballot, digest, norm, finite, damaged, sums, age_ms)

// One island's part in a commit. From `note` to `syncs` it is as in its operation.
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
  uint64_t own_steps = 0;
  uint64_t joined_at = 0;
  bool syncs = false;
  double late = 0;       // Seconds by which it came to the round after the first.
  bool adopted = false;  // It has taken the run's state on its way into the round.
};
ZEROBAND_RECORD(Contributor, id, name, ranks, weight, scale, norm, note, total, closing, pace,
                own_steps, joined_at, syncs, late, adopted)

struct Outcome {
  uint64_t serial = 0;
  Id ballot = 0;  // 0 if nothing was exchanged.
  Reason error;
  StateVersion state;
  std::vector<Contributor> contributors;  // Longest-serving first.
  std::optional<Model> model;    // If set, the operation did not run: the run has this other model.
  std::optional<Policy> policy;  // With that model: the one by which it is cut into fragments.
  uint32_t calls_beside = 0;     // The most that any contributor has made beside this round.
  // In a tuned run: the plan that the round followed, with the rates of its outer step.
  std::optional<RoundPlan> plan;
  bool complete = false;  // In a tuned run: no island has steps that a sync() or the end waits for.
  // Set by an island that has taken the run's state: its steps since its last round still count.
  bool keeps_steps = false;

  [[nodiscard]] const Contributor* find(Id island) const {
    const auto found = std::ranges::find(contributors, island, &Contributor::id);
    return found == contributors.end() ? nullptr : &*found;
  }
  [[nodiscard]] bool is_probe() const { return plan && plan->probe != 0; }
  [[nodiscard]] bool has_weight() const {
    return std::ranges::any_of(contributors, &Contributor::weight);
  }
};
ZEROBAND_RECORD(Outcome, serial, ballot, error, state, contributors, model, policy, calls_beside,
                plan, complete, keeps_steps)

}  // namespace zeroband
