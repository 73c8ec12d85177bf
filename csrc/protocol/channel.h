// What the ranks of one island and its rank 0 tell each other. They all run one release.
//
// Ranks say what they have reached. Rank 0 sends every rank the same directives in the same order.
#pragma once

#include <variant>

#include "protocol/operation.h"
#include "protocol/status.h"
#include "protocol/view.h"

namespace zeroband {

// Run the pending operation under this ballot, dropping any earlier try.
struct Start {
  Id ballot = 0;
  Position position;
  uint64_t weight = 0;
  double scale = 1;
  RoundPlan plan;
  bool alone = false;  // A call that the rest of the run has left behind covers this island only.

  // It is for the call behind the pending round, which goes on.
  [[nodiscard]] bool concurrent() const { return position.turn != 0; }
};
ZEROBAND_RECORD(Start, ballot, position, weight, scale, plan, alone)

// Bring the downloaded state to `target`, dropping any try at the operation.
struct Fetch {
  uint64_t serial = 0;
  Id target = 0;
  uint64_t round = 0;
  Id base = 0;  // The island's own state, if it can be trusted as a starting point.
  // Of the updates that the run makes meanwhile.
  CodecId codec = CodecId::fp32;
  uint32_t rounds_per_period = 1;
};
ZEROBAND_RECORD(Fetch, serial, target, round, base, codec, rounds_per_period)

// Take the downloaded state in place of the island's own.
struct Adopt {
  StateVersion state;
};
ZEROBAND_RECORD(Adopt, state)

// The pending operation is over, or the concurrent call behind it is.
struct Finish {
  Outcome outcome;
  bool concurrent = false;
};
ZEROBAND_RECORD(Finish, outcome, concurrent)

// The island is out of the run for good.
struct Halt {
  Reason reason;
};
ZEROBAND_RECORD(Halt, reason)

// Whom the island waits for.
struct Notice {
  std::string waiting;
  bool within_island = false;
};
ZEROBAND_RECORD(Notice, waiting, within_island)

// From a rank, its part of the checksum of a state. From rank 0, the sum of all parts.
struct Checksum {
  Id state = 0;
  Id sum = 0;
};
ZEROBAND_RECORD(Checksum, state, sum)

// From rank 0, to all. Ranks ask after each step whether to land a round that has no fixed overlap,
// and number their questions alike.
struct Landing {
  uint64_t answered = 0;  // The latest question that has an answer,
  uint64_t lands_at = 0;  // and the latest whose answer is yes.
};
ZEROBAND_RECORD(Landing, answered, lands_at)

using Directive =
    std::variant<View, Start, Fetch, Adopt, Finish, Halt, Notice, Event, Checksum, Landing>;
ZEROBAND_TAG(Landing, "landing")
ZEROBAND_TAG(Checksum, "checksum")
ZEROBAND_TAG(Start, "start")
ZEROBAND_TAG(Fetch, "fetch")
ZEROBAND_TAG(Adopt, "adopt")
ZEROBAND_TAG(Finish, "finish")
ZEROBAND_TAG(Halt, "halt")
ZEROBAND_TAG(Notice, "notice")

// One rank's part of a vote.
struct Done {
  Id ballot = 0;
  Id digest = 0;
  double squares = 0;
  bool finite = true;
  bool altered = false;  // Its state is not what it last sealed.
  Id imbalance = 0;      // The ranks' add up to 0 if all replicas are equal.
  Sums sums;
};
ZEROBAND_RECORD(Done, ballot, digest, squares, finite, altered, imbalance, sums)

// A connection that the ballot's all-reduce uses has broken.
struct Failed {
  Id ballot = 0;
};
ZEROBAND_RECORD(Failed, ballot)

struct Fetched {
  uint64_t serial = 0;
  bool remote = false;    // It still needs chunks from other islands,
  bool lagging = false;   // and has not yet had enough of them to gain on the run.
  bool complete = false;  // Every chunk is at the target.
  bool operator==(const Fetched&) const = default;
};
ZEROBAND_RECORD(Fetched, serial, remote, lagging, complete)

struct LinkHealth {
  std::vector<Id> unreachable;
  bool settled = false;  // Each link is either up or given up on.
  bool accepts = false;  // Another island has dialled this rank.
  std::vector<Id> backlogged;
  std::vector<Route> routes;
  std::vector<Id> hung_up;  // See Transport::Health.
  bool operator==(const LinkHealth&) const = default;
};
ZEROBAND_RECORD(LinkHealth, unreachable, settled, accepts, backlogged, routes, hung_up)

struct Heartbeat {
  LinkHealth links;
  Metrics metrics;
  bool held_up = false;  // The rank's data thread is busy, and this repeats its last heartbeat.
};
ZEROBAND_RECORD(Heartbeat, links, metrics, held_up)

// The rank's process has been sent SIGTERM.
struct Terminating {};
BOOST_DESCRIBE_STRUCT(Terminating, (), ())

using RankMessage =
    std::variant<Operation, Done, Failed, Fetched, Heartbeat, Checksum, Terminating, Landing>;
ZEROBAND_TAG(Terminating, "terminating")
ZEROBAND_TAG(Operation, "operation")
ZEROBAND_TAG(Done, "done")
ZEROBAND_TAG(Failed, "failed")
ZEROBAND_TAG(Fetched, "fetched")
ZEROBAND_TAG(Heartbeat, "heartbeat")

}  // namespace zeroband
