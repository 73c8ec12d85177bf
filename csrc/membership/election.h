// Finds, runs and replaces the coordinator, for one island or for a standalone coordinator.
//
// A process either follows one coordinator or runs one. Whoever loses its coordinator starts its
// own, and each coordinator probes every address that the run has had. When two meet, the
// lower-ranked one redirects its islands to the other. So a start, a hand-over and the healing of a
// split are the same few steps. A coordinator that cannot be dialled is reached through an island
// that follows it.
#pragma once

#include <memory>

#include "membership/address_book.h"
#include "membership/coordinator.h"
#include "membership/island_protocol.h"

namespace zeroband {

struct ElectionConfig {
  std::string run;
  CoordinatorInfo self;
  std::vector<std::string> seeds;  // The coordinator's addresses, as the user gave them.
  bool holds_seed = false;         // This process listens at one of them.
  Time heartbeat_timeout{};
  bool serves_any_run = false;  // Whichever comes first, one at a time.
};

struct Dial {
  ConnectionId connection = 0;
  std::string address;
};

using Action = std::variant<Dial, Send>;

// An election gives odd ids to the connections that it dials. Its caller gives even ones, from 2,
// to those that it accepts.
constexpr bool was_dialled(ConnectionId connection) { return connection % 2 != 0; }

class Election {
 public:
  Election(ElectionConfig config, std::optional<IslandProtocol> island, Time now);

  void on_message(Time now, ConnectionId connection, Message message);
  void on_lost(Time now, ConnectionId connection, ConnectionError error, const std::string& detail);
  // Bytes have come, if not yet a whole message.
  void on_heard(Time now, ConnectionId connection);
  void tick(Time now);

  // Calls change(IslandProtocol&), then tells the coordinator.
  template <class Change>
  void update(Time now, const Change& change) {
    set_time(now);
    change(*island_);
    flush();
  }
  // While one of its ranks is silent, an island stays out of the run.
  void set_present(Time now, bool present);
  // Like being absent, but the others are told that the island has left.
  void withdraw(Time now);
  void leave(Time now);

  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  std::vector<Directive> take_directives() { return island_->take_directives(); }
  [[nodiscard]] const IslandProtocol& island() const { return *island_; }
  // The address at which it has reached another process's coordinator; empty if it has not.
  [[nodiscard]] std::string followed() const {
    return upstream_ && upstream_->reached ? upstream_->address : "";
  }
  [[nodiscard]] bool hosting() const { return coordinator_ != nullptr; }
  [[nodiscard]] bool vacant() const { return !coordinator_ || coordinator_->info().islands == 0; }

 private:
  static constexpr ConnectionId kOwn = 0;  // Between the island and the coordinator beside it.

  // The connection to a coordinator in another process.
  struct Upstream {
    ConnectionId connection;
    std::string address;
    Time heard;
    int redirects;  // That led here without a view in between.
    Id coordinator = 0;
    // A coordinator has spoken. A new one has no view until all have come, some through relays.
    bool reached = false;
    bool spans_a_pause = false;  // What arrives on it may be old.
  };

  void set_time(Time now);
  void flush();
  bool route_coordinator_sends();
  bool send_report();
  void send_hello();
  void send(ConnectionId connection, std::optional<Message> message);
  ConnectionId dial(const std::string& address);

  void from_coordinator(Message message);
  void on_view(View view);
  void on_coordinator_left();
  void on_redirect(const std::string& address);
  void from_visitor(ConnectionId connection, Message message);
  void serve(const std::string& run);
  void reply(ConnectionId connection, Message last);
  bool turn_away(ConnectionId connection, const std::string& run);

  void start_coordinator();
  void follow(const std::string& address, int redirects);
  void lose_upstream(bool coordinator_is_gone);

  void probe();
  std::optional<std::string> end_probe(ConnectionId connection);
  [[nodiscard]] Answer answer() const;
  void on_answer(const std::string& address, const Answer& answer);
  void on_probe_lost(const std::string& address, ConnectionError error, const Reason& detail);
  void note_dead(const std::string& address, Id answered_by);
  void note_hang_ups();

  ElectionConfig config_;
  std::optional<IslandProtocol> island_;
  std::unique_ptr<Coordinator> coordinator_;
  std::optional<Upstream> upstream_;
  AddressBook addresses_;
  std::vector<Peer> peers_;  // Those that should meet this island again at its next coordinator.
  bool present_ = true;
  bool left_ = false;
  Time now_;
  Time patient_until_{};  // Until then, no awaited island is taken for dead.
  Time reported_{};
  Report last_report_;
  ConnectionId next_connection_ = 1;
  uint64_t coordinators_started_ = 0;
  std::vector<Action> actions_;
};

}  // namespace zeroband
