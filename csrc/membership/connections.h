// Who is in a coordinator's roster, who is awaited there, and who contends for a name in it.
#pragma once

#include <deque>
#include <map>

#include "membership/roster.h"

namespace zeroband {

class Connections {
 public:
  Connections(Roster& roster, Outbox& outbox) : roster_(roster), outbox_(outbox) {}

  // Refuses a flawed hello. Any other is a contender until settle_contenders() finds its name free.
  void on_hello(ConnectionId connection, Hello hello);
  void on_contender_report(ConnectionId connection, Report report);
  // Returns the commits that the hellos of the islands that it enrolled told of.
  std::vector<Outcome> settle_contenders(Time now);

  // `how` completes a sentence that begins with the island's name. True if it was in the roster.
  bool on_gone(ConnectionId connection, EventKind kind, const std::string& how);
  void refuse(const IslandRecord& island, const Reason& reason);
  // Gives up on silent islands, and on awaited ones whose time is over. True if there were any.
  bool expire(Time now);

  // Nothing is decided while an island is awaited: it may hold a commit or work that others lack.
  void await_peers_of(const IslandRecord& island, Time now);
  void stop_awaiting(Id island);
  // Closes every connection but `own`, and awaits its island for the time `hold`.
  void reset(Time now, ConnectionId own, Time hold);

  [[nodiscard]] bool has_contenders() const { return !contenders_.empty(); }
  [[nodiscard]] bool awaits_anyone() const { return !awaited_.empty(); }
  // An island of this name has lately left.
  [[nodiscard]] bool has_had(const std::string& name) const;
  [[nodiscard]] std::vector<Peer> awaited() const;
  [[nodiscard]] std::vector<ConnectionId> ids() const;

 private:
  struct Awaited {
    Peer peer;
    Time deadline;
  };
  struct Contender {
    ConnectionId connection;
    Hello hello;
    uint64_t challenge = 0;  // If the island of that name sees this serial, it is alive.
  };

  IslandRecord& add(ConnectionId connection, Profile profile, bool was_active);
  void enrol(Time now, ConnectionId connection, Hello hello);
  void remove(const IslandRecord& island);
  void send_refusal(ConnectionId connection, const std::string& name, const Reason& reason);
  void await(const Peer& peer, Time deadline);

  Roster& roster_;
  Outbox& outbox_;
  std::map<Id, Awaited> awaited_;
  std::vector<Contender> contenders_;
  std::deque<Id> departed_;  // Not to be awaited, though others may still name them as peers.
  std::deque<std::pair<std::string, int32_t>> former_indices_;
};

}  // namespace zeroband
