// What islands and coordinators tell each other.
//
// An island repeats its whole situation in a Report; a coordinator answers with Views and Outcomes.
// An operation (a round, or a call on the global group) runs under a ballot: one attempt of the
// view, and one position in the sequence of commits under that attempt.
//
// A revision changes which tensors the run shares. A round in which any island asks for one commits
// without moving anything, and leaves the state `revising`. Each of its participants then offers
// the new model under a higher revision, and the run goes on from those offers. Any other island
// is answered with the run's model, and offers that instead.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/digest.h"
#include "plan/layout.h"

namespace zeroband {

using Id = uint64_t;  // Random or hashed; 0 means none.
using Time = std::chrono::milliseconds;

// Names a value of the anchor and momentum, and says how much work lies behind it.
struct Lineage {
  Id id = 0;
  Id history = 0;  // Drawn at the run's first cold start.
  Id model = 0;
  uint64_t round = 0;
  uint64_t work = 0;  // Committed island-steps.
  uint64_t step = 0;
  uint32_t islands = 0;  // How many islands did the latest work,
  std::string first;     // and the first of them by name.
  uint64_t revision = 0;
  bool revising = false;
  uint64_t end = 0;  // The total of steps at which this state is the final model; else 0.
  bool operator==(const Lineage&) const = default;
};

// Most work wins. The order is total, and a state outranks its ancestors.
bool outranks(const Lineage& a, const Lineage& b);

struct Setting {
  std::string name;
  std::string value;
};

struct Profile {
  Id id = 0;  // New at each launch.
  std::string name;
  std::vector<std::string> addresses;  // One for each rank; empty where it cannot be dialled.
  std::vector<Setting> settings;       // These must be equal throughout a run.
  uint32_t min_islands = 1;
  uint32_t heartbeat_timeout_ms = 0;
  uint32_t round_timeout_ms = 0;
  bool pause_for_joins = false;
};

struct Offer {
  Model model;
  Layout layout;
  std::string traits;      // Shown to every island, unread.
  bool adaptable = false;  // If the run has another model, tell the island instead of refusing it.
};

enum class OpKind : uint8_t { join, round, call };

struct Operation {
  OpKind kind = OpKind::join;
  std::string signature;  // Calls pair only with calls of the same signature.
  uint64_t weight = 0;    // In the mean: steps behind a round, or ranks behind a call.
  uint64_t steps = 0;     // Steps that no earlier round has counted as work.
  std::string note;  // Passed on to every island, unread: the ranks' distinct notes, a line each.
  // A round asks for a revision in its place; a join waits for the run to reach its next model.
  bool revises = false;
  uint64_t total = 0;   // The step at which this island's training ends; 0 if unknown.
  bool last = false;    // This round makes the final model.
  bool yields = false;  // A call of zeroband's own, which lets the script's calls go first.
  bool operator==(const Operation&) const = default;
};

// Every rank of the island holds the whole result of this ballot.
struct Vote {
  Id ballot = 0;
  Id digest = 0;  // Of the state that the round started from; 0 abstains.
  double norm = 0;
  bool finite = true;
  bool operator==(const Vote&) const = default;
};

struct Figures {
  uint64_t steps = 0;
  uint64_t bytes_sent = 0;
  double bytes_per_second = 0;
  double seconds_waiting = 0;
  double seconds_running = 0;
  double round_seconds = 0;
  double norm = 0;
  bool operator==(const Figures&) const = default;
};

struct Report {
  uint64_t seen = 0;     // The serial of the coordinator's latest message.
  uint64_t attempt = 0;  // The highest seen from any coordinator.
  Lineage state;
  bool live = false;    // The state comes from a running group, not from a start or a checkpoint.
  bool active = false;  // In the last view seen.
  bool wants_in = false;
  std::optional<Operation> operation;
  std::optional<Vote> vote;
  Id failed = 0;      // A ballot that cannot finish.
  bool warm = false;  // A download has had every chunk once, and the island's links are settled.
  Id fetched = 0;     // A state that has been downloaded whole.
  std::vector<Id> unreachable;
  bool accepts = false;  // Another island has dialled this one.
  int32_t index = -1;
  bool index_firm = false;
  int32_t next_index = 0;
  uint64_t seniority = 0;
  Figures figures;
  bool operator==(const Report&) const = default;
};

struct Contributor {
  Id id = 0;
  std::string name;
  uint32_t ranks = 0;
  uint64_t weight = 0;
  double scale = 1;  // 0 if left out as non-finite; between 0 and 1 if clipped.
  double norm = 0;
  std::string note;
};

struct Outcome {
  uint64_t serial = 0;
  Id ballot = 0;
  std::string error;  // If set, the calls under this ballot disagreed and all of them fail.
  Lineage state;
  std::vector<Contributor> contributors;  // Longest-serving first.
  std::optional<Model> model;  // If set, the operation did not run: the run has this other model.
};

struct Peer {
  Id id = 0;
  std::string name;
  std::string address;
  bool accepts = false;
};

struct Hello {
  std::string run;
  Profile profile;
  std::optional<Offer> offer;
  Report report;
  std::optional<Outcome> last_outcome;  // For islands whose coordinator died before telling them.
  std::vector<Peer> peers;              // Those that it expects to follow it here.
  std::vector<std::string> known;       // Addresses at which the run may have other groups.
};

enum class Role : uint8_t { idle, joining, active };

struct Place {
  Id id = 0;
  std::string name;
  std::vector<std::string> addresses;
  Role role = Role::idle;
  bool taking_part = false;
  bool behind = false;   // It needs the group's state.
  bool founder = false;  // It starts training with the others, not after a round.
  bool accepts = false;
  int32_t index = -1;
  uint64_t seniority = 0;
  Id layout = 0;
  double share = 0;
  double scale = 1;
  std::string traits;
  std::string blocked;  // Why it cannot go on, if only a change elsewhere can help.
  bool operator==(const Place&) const = default;
};

// Enough about a coordinator to say which of two should give way.
struct Host {
  Id id = 0;
  std::string name;
  std::string address;
  bool standalone = false;
  bool accepts = false;
  uint32_t islands = 0;
};

struct View {
  uint64_t serial = 0;
  Host host;
  bool started = false;
  uint64_t attempt = 0;  // Rises across coordinators too, so stale frames are known as such.
  Id salt = 0;
  uint64_t sequence = 0;
  Lineage state;
  std::vector<Place> places;  // Longest-serving first.
  std::vector<Id> layout_ids;
  std::vector<Layout> layouts;  // Those of layout_ids; left out while they stay the same.
  int32_t next_index = 0;
  std::vector<std::string> reasons;
  Lineage ended;  // The final model's state, remembered after its holders have left.

  [[nodiscard]] const Place* find(Id island) const;
  [[nodiscard]] Id ballot() const { return mix(mix(salt, attempt), sequence); }
};

struct Ping {
  uint64_t serial = 0;
  std::string waiting;
};

// The island's state is corrupt: it must fetch the group's.
struct Discard {
  uint64_t serial = 0;
};

struct Refusal {
  std::string reason;
};

struct Redirect {
  std::string address;
};

struct Leave {};

struct Probe {
  std::string run;
  std::optional<Host> from;
};

struct Answer {
  std::string run;
  Id id = 0;
  std::optional<Host> hosting;
  std::vector<std::string> follows;
};

struct Inquiry {
  std::string run;
};

struct Event {
  double seconds_ago = 0;
  std::string text;
};

struct IslandSurvey {
  Place place;
  std::string activity;
  Figures figures;
};

struct Survey {
  std::string run;
  std::string coordinator;
  Lineage state;
  std::string waiting;
  std::vector<Setting> settings;
  std::vector<IslandSurvey> islands;
  std::vector<Event> events;
};

using Message = std::variant<Hello, Report, View, Outcome, Ping, Discard, Refusal, Redirect, Leave,
                             Probe, Answer, Inquiry, Survey>;

template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

// "a", "a and b", "a, b and c"
std::string list_of(const std::vector<std::string>& names);

}  // namespace zeroband
