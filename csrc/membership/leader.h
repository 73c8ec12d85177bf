// Rank 0 speaks for its island: it tells the member what all of the ranks have achieved.
#pragma once

#include "membership/node.h"

namespace zeroband {

// One rank's share of a vote.
struct Done {
  Id ballot = 0;
  Id digest = 0;
  double squares = 0;
  bool finite = true;
};

struct Failed {
  Id ballot = 0;
};

struct Fetched {
  uint64_t serial = 0;
  bool warm = false;
  bool complete = false;
  bool operator==(const Fetched&) const = default;
};

// A rank's heartbeat.
struct Pulse {
  LinkHealth links;
  Figures figures;
};

using RankMessage = std::variant<Operation, Done, Failed, Fetched, Pulse>;

class Leader {
 public:
  Leader(Node& node, const Profile& profile, Time now);

  void on_message(Time now, uint32_t rank, RankMessage message);
  void on_exit(Time now, uint32_t rank);
  void tick(Time now);
  // For every rank, in order.
  std::vector<Directive> take_directives();

 private:
  struct Rank {
    Time heard{};
    std::optional<Operation> operation;
    Done done;
    Fetched fetched;
    Pulse pulse;
  };

  void submit(Time now);
  void vote(Time now, Id ballot);
  void report_fetched(Time now, uint64_t serial);
  void report_pulses(Time now);
  [[nodiscard]] std::string trouble(Time now) const;
  [[nodiscard]] std::string stragglers() const;

  Node& node_;
  Id island_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  std::vector<Rank> ranks_;
  Time ticked_;
  std::optional<Time> stuck_since_;
  std::string stuck_on_;
  std::vector<Directive> directives_;
};

}  // namespace zeroband
