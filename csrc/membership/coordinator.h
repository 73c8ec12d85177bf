// The coordinator of one group of islands: messages and ticks in, messages out.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "membership/group.h"

namespace zeroband {

// Silence is judged over this many heartbeats.
constexpr int kBeatsPerTimeout = 8;

struct Letter {
  ConnectionId connection = 0;
  std::optional<Message> message;  // None closes the connection.
};

class Coordinator {
 public:
  Coordinator(Host host, Id salt, Time now) : host_(std::move(host)), salt_(salt), now_(now) {}

  void on_hello(Time now, ConnectionId connection, Hello hello);
  void on_report(Time now, ConnectionId connection, Report report);
  void on_gone(Time now, ConnectionId connection, const std::string& how);
  void tick(Time now);

  // Nothing listens where this island did, so it will not come.
  void on_dead(Id island);
  // Others may have gone on without this process: they must say hello again before any commit.
  void on_pause(Time now, ConnectionId own, Time hold);

  std::vector<Letter> take_letters() { return std::exchange(letters_, {}); }
  [[nodiscard]] std::vector<ConnectionId> connections() const;
  [[nodiscard]] std::vector<Peer> awaited() const;
  [[nodiscard]] bool seats(const std::string& address) const;
  [[nodiscard]] Host host() const;
  Survey survey(Time now);

 private:
  struct Awaited {
    Peer peer;
    Time deadline;
  };
  struct Contender {
    ConnectionId connection;
    Hello hello;
    uint64_t challenge;  // If the island of that name sees this serial, it is alive.
  };

  Seat* find(ConnectionId connection);
  void seat(ConnectionId connection, Hello hello);
  void unseat(const Seat& seat, const std::string& how);
  void refuse(ConnectionId connection, const std::string& name, const std::string& reason);
  void await(const Peer& peer, Time timeout);
  void settle_contenders();

  void reconcile();
  void repeat_outcomes();
  void send_corrections();
  bool drop_refused();
  void publish();
  bool judge();
  void remember(const Outcome& outcome);
  void deliver(Seat& seat, Outcome outcome, bool ends_operation);
  std::string waiting();

  Host host_;
  Id salt_;
  Time now_;
  Group group_;
  View view_;
  bool redo_ = false;
  uint64_t serial_ = 0;
  std::map<Id, Awaited> awaited_;
  std::vector<Contender> contenders_;
  std::deque<Id> departed_;
  std::deque<std::pair<std::string, int32_t>> former_indices_;
  std::deque<Outcome> outcomes_;
  std::deque<std::pair<Time, std::string>> events_;
  std::vector<Letter> letters_;
};

}  // namespace zeroband
