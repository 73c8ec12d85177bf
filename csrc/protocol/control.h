// What islands and coordinators tell each other.
//
// An island introduces itself with a Hello, and from then on repeats its whole situation in a
// Report. The coordinator answers with Views and Outcomes. Its messages carry a rising serial.
#pragma once

#include <variant>

#include "protocol/operation.h"
#include "protocol/status.h"
#include "protocol/view.h"

namespace zeroband {

// What does not change while an island's processes live.
struct Profile {
  Id id = 0;  // New at each launch.
  std::string name;
  std::vector<std::string> addresses;  // One for each rank; empty where it cannot be dialled.
  std::vector<Setting> settings;       // As it was launched. These must be equal throughout a run.
  uint32_t min_islands = 1;
  uint32_t heartbeat_timeout_ms = 0;
  uint32_t round_timeout_ms = 0;
  VersionRange versions = kProtocolVersions;
};
ZEROBAND_RECORD(Profile, id, name, addresses, settings, min_islands, heartbeat_timeout_ms,
                round_timeout_ms, versions)

// What an island would like to train, and how.
struct Offer {
  Model model;
  Layout layout;
  Policy policy;
  std::vector<Setting> settings;  // Those in force, which a script may have changed since launch.
  std::string hardware;           // In words. If not empty, it must be equal throughout a run.
  std::string traits;             // Shown to every island, unread.
  bool adaptable = false;  // If the run has another model, tell the island instead of refusing it.
  bool pause_for_joins = false;  // Its state can be sent only while training stands still.
  // By rank. Ranks with equal numbers have equal snapshots, which then cross between islands once.
  std::vector<uint32_t> twins;
  uint32_t loaded = 0;         // Ranks the evidence that the script has loaded weights.
  bool other_run = false;      // The state is from a checkpoint that a run of another name saved.
  uint64_t frozen_values = 0;  // Those of the script's modules that are not in the model.
};
ZEROBAND_RECORD(Offer, model, layout, policy, settings, hardware, traits, adaptable,
                pause_for_joins, twins, loaded, other_run, frozen_values)

// A call that the script makes while a round is in flight. It runs beside the round, among the same
// islands. If the round commits first, it becomes an ordinary operation.
struct ConcurrentCall {
  Operation operation;
  std::optional<Vote> vote;
  Id failed = 0;
  bool operator==(const ConcurrentCall&) const = default;
};
ZEROBAND_RECORD(ConcurrentCall, operation, vote, failed)

// The most trained state that an island without the run's state knows to have existed.
struct Heard {
  Id history = 0;  // 0 if it is not known.
  uint64_t round = 0;
  uint64_t work = 0;
  bool operator==(const Heard&) const = default;
};
ZEROBAND_RECORD(Heard, history, round, work)

struct Report {
  uint64_t seen = 0;     // The serial of the coordinator's latest message.
  uint64_t attempt = 0;  // The highest seen from any coordinator.
  StateVersion state;
  bool live = false;      // The state comes from a running run, not from a start or a checkpoint.
  bool active = false;    // In the last view seen.
  bool wants_in = false;  // The script has reached its first step or call.
  std::optional<Operation> operation;
  std::optional<Vote> vote;
  Id failed = 0;  // A ballot that cannot finish.
  std::optional<ConcurrentCall> call;
  uint32_t calls_beside = 0;  // The script's calls that have committed beside this round.
  Heard heard;
  Id kept_up = 0;        // A state during which its download has gained on the run.
  bool ready = false;    // Its download is complete, and each of its links is up or given up on.
  bool adopted = false;  // It has taken the run's state within its operation.
  Id fetched = 0;        // A state that has been downloaded whole.
  std::vector<Id> unreachable;
  std::vector<Id> backlogged;  // Sorted. See Transport::Health.
  std::vector<Route> routes;
  bool accepts = false;  // Another island has dialled this one.
  int32_t index = -1;
  bool index_firm = false;  // The index comes from a checkpoint or from training.
  int32_t next_index = 0;
  uint64_t seniority = 0;
  Metrics metrics;
  Id orders = 0;  // A digest of those that it knows.
  // It has a running run's trained state, and may go on from that whatever it has heard.
  [[nodiscard]] bool is_trained() const { return live && state.id != 0 && state.work > 0; }
  void hear_of(const StateVersion& other) {
    if (!is_trained() && other.work > heard.work) heard = {other.history, other.round, other.work};
  }
  bool operator==(const Report&) const = default;
};
ZEROBAND_RECORD(Report, seen, attempt, state, live, active, wants_in, operation, vote, failed, call,
                calls_beside, heard, kept_up, ready, adopted, fetched, unreachable, backlogged,
                routes, accepts, index, index_firm, next_index, seniority, metrics, orders)

// Another island, as far as one needs to know it to find it again.
struct Peer {
  Id id = 0;
  std::string name;
  std::string address;
  bool accepts = false;
};
ZEROBAND_RECORD(Peer, id, name, address, accepts)

struct Hello {
  std::string run;
  Profile profile;
  std::optional<Offer> offer;
  Report report;
  // Its latest commits, for islands whose coordinator died before telling them.
  std::vector<Outcome> outcomes;
  std::vector<Peer> peers;         // Those that it expects to follow it here.
  std::vector<std::string> known;  // Addresses at which the run may have other coordinators.
  std::vector<Layout> layouts;     // Those that its download's chunks were cut for.
  Orders orders;
};
ZEROBAND_RECORD(Hello, run, profile, offer, report, outcomes, peers, known, layouts, orders)

// The coordinator's heartbeat.
struct Ping {
  uint64_t serial = 0;
  std::string waiting;
  uint64_t progress = 0;  // Changes whenever any island takes a step or receives data.
};
ZEROBAND_RECORD(Ping, serial, waiting, progress)

// The island's state is corrupt: it must fetch the run's.
struct Discard {
  uint64_t serial = 0;
};
ZEROBAND_RECORD(Discard, serial)

struct Refusal {
  Reason reason;
};
ZEROBAND_RECORD(Refusal, reason)

struct Redirect {
  std::string address;  // Empty if the sender is itself looking for the coordinator.
};
ZEROBAND_RECORD(Redirect, address)

struct Leave {};
BOOST_DESCRIBE_STRUCT(Leave, (), ())

// Asks whether there is a coordinator at an address.
struct Probe {
  std::string run;
  std::optional<CoordinatorInfo> from;
};
ZEROBAND_RECORD(Probe, run, from)

struct Answer {
  std::string run;
  Id id = 0;
  std::optional<CoordinatorInfo> hosting;
  std::vector<std::string> follows;  // Addresses of the coordinator that it uses instead.
};
ZEROBAND_RECORD(Answer, run, id, hosting, follows)

using Message = std::variant<Hello, Report, View, Outcome, Ping, Discard, Refusal, Redirect, Leave,
                             Probe, Answer, StatusRequest, RunStatus>;

ZEROBAND_TAG(Hello, "hello")
ZEROBAND_TAG(Report, "report")
ZEROBAND_TAG(Outcome, "outcome")
ZEROBAND_TAG(Ping, "ping")
ZEROBAND_TAG(Discard, "discard")
ZEROBAND_TAG(Refusal, "refusal")
ZEROBAND_TAG(Redirect, "redirect")
ZEROBAND_TAG(Leave, "leave")
ZEROBAND_TAG(Probe, "probe")
ZEROBAND_TAG(Answer, "answer")
ZEROBAND_TAG(StatusRequest, "status_request")
ZEROBAND_TAG(RunStatus, "run_status")

}  // namespace zeroband
