// Finds, hosts and replaces the coordinator, for one island or for a standalone coordinator.
//
// A node either follows one coordinator or hosts one. Whoever loses its coordinator hosts, and
// hosts probe every address that the run has had. When two hosts meet, the lesser sends its
// islands over. So a start, a hand-over and the healing of a split are the same few steps.
#pragma once

#include <map>

#include "membership/coordinator.h"
#include "membership/member.h"

namespace zeroband {

struct NodeConfig {
  std::string run;
  Host self;
  std::vector<std::string> seeds;
  bool holds_seed = false;
  Time heartbeat_timeout{};
  bool serves_any_run = false;  // Whichever comes first, one at a time.
};

enum class Loss : uint8_t {
  closed,     // The connection ended, or could not be made.
  no_server,  // The machine is there and nothing listens.
  rejected,   // What listens is not of this run: another token, version or program.
};

struct Dial {
  ConnectionId connection = 0;
  std::string address;
};

using Action = std::variant<Dial, Letter>;

class Node {
 public:
  // Connections that the node dials get odd ids; the caller gives even ones, from 2, to the rest.
  Node(NodeConfig config, std::optional<Member> member, Time now);

  void on_message(Time now, ConnectionId connection, Message message);
  void on_lost(Time now, ConnectionId connection, Loss loss, const std::string& detail);
  void tick(Time now);

  // Changes the member, then tells the coordinator.
  template <class Change>
  void update(Time now, const Change& change) {
    observe(now);
    change(*member_);
    flush();
  }
  // While one of its ranks is silent, an island stays out of the run.
  void set_present(Time now, bool present);
  void leave(Time now);

  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  std::vector<Directive> take_directives() { return member_->take_directives(); }
  [[nodiscard]] bool hosting() const { return coordinator_.has_value(); }
  [[nodiscard]] bool vacant() const { return !coordinator_ || coordinator_->host().islands == 0; }

 private:
  static constexpr ConnectionId kOwn = 0;  // Between the member and the coordinator beside it.

  struct Upstream {
    ConnectionId connection;
    std::string address;
    Time heard;
    int redirects;
    Id host = 0;
    bool spans_a_pause = false;  // What arrives on it may be old.
  };
  struct Contact {
    bool seed = false;
    bool urgent = false;
    Time learned{};
    Time probed = Time::min() / 2;
    ConnectionId connection = 0;
    std::optional<Time> dead_since;
    std::optional<Time> rival_since;
  };

  void observe(Time now);
  bool deliver_letters();
  void flush();
  void send(ConnectionId connection, std::optional<Message> message);
  void from_coordinator(Message message);
  void reply(ConnectionId connection, Message last);
  bool turns_away(ConnectionId connection, const std::string& run);
  void from_visitor(ConnectionId connection, Message message);
  void on_view(View view);

  void host();
  void follow(const std::string& address, int redirects);
  void lose_upstream(bool host_is_gone);
  void introduce();

  // contacts.cpp
  void learn(const std::string& address, bool urgent);
  void probe();
  void on_answer(const std::string& address, const Answer& answer);
  void on_probe_lost(const std::string& address, Loss loss, const std::string& detail);
  void note_dead(const std::string& address, Id answered_by);
  [[nodiscard]] Answer answer() const;
  [[nodiscard]] std::optional<std::string> probed_over(ConnectionId connection) const;
  ConnectionId dial(const std::string& address);

  NodeConfig config_;
  std::optional<Member> member_;
  std::optional<Coordinator> coordinator_;
  std::optional<Upstream> upstream_;
  std::map<std::string, Contact> contacts_;
  std::vector<Peer> peers_;
  bool present_ = true;
  bool left_ = false;
  Time now_;
  Time patient_until_{};
  Time reported_{};
  Report last_report_;
  ConnectionId next_connection_ = 1;
  uint64_t hostings_ = 0;
  std::vector<Action> actions_;
};

}  // namespace zeroband
