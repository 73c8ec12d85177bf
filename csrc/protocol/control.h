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
};
ZEROBAND_RECORD(Offer, model, layout, policy, settings, hardware, traits, adaptable,
                pause_for_joins)

// A call that the script makes while a round is in flight. It runs beside the round, among the same
// islands. If the round commits first, it becomes an ordinary operation.
struct ConcurrentCall {
  Operation operation;
  std::optional<Vote> vote;
  Id failed = 0;
  bool operator==(const ConcurrentCall&) const = default;
};
ZEROBAND_RECORD(ConcurrentCall, operation, vote, failed)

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
  bool warm = false;  // A download has had every chunk once, and the island's links are settled.
  Id fetched = 0;     // A state that has been downloaded whole.
  std::vector<Id> unreachable;
  bool accepts = false;  // Another island has dialled this one.
  int32_t index = -1;
  bool index_firm = false;  // The index comes from a checkpoint or from training.
  int32_t next_index = 0;
  uint64_t seniority = 0;
  Metrics metrics;
  bool operator==(const Report&) const = default;
};
ZEROBAND_RECORD(Report, seen, attempt, state, live, active, wants_in, operation, vote, failed, call,
                calls_beside, warm, fetched, unreachable, accepts, index, index_firm, next_index,
                seniority, metrics)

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
};
ZEROBAND_RECORD(Hello, run, profile, offer, report, outcomes, peers, known)

// The coordinator's heartbeat.
struct Ping {
  uint64_t serial = 0;
  std::string waiting;
};
ZEROBAND_RECORD(Ping, serial, waiting)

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
