#include "membership/election.h"

#include <set>

#include "base/text.h"

namespace zeroband {
namespace {

constexpr int kMaxRedirects = 3;
constexpr Time kWaitForDirectContact{1000};

// Size comes before name, so that a returning island does not take the role from a running run.
bool prevails(const CoordinatorInfo& a, const CoordinatorInfo& b) {
  return std::tie(a.standalone, a.accepts, a.islands, b.name, a.id) >
         std::tie(b.standalone, b.accepts, b.islands, a.name, b.id);
}

}  // namespace

Election::Election(ElectionConfig config, std::optional<IslandProtocol> island, Time now)
    : config_(std::move(config)),
      island_(std::move(island)),
      addresses_(config_.self.address, config_.seeds),
      now_(now) {
  if (island_) island_->on_disconnected("a coordinator at " + list_of(config_.seeds));
  if (config_.holds_seed) start_coordinator();
  probe();
  flush();
}

// Notices that this process was itself stopped, before it acts on anything that it was sent.
void Election::set_time(Time now) {
  const bool paused = now - now_ > config_.heartbeat_timeout / 2;
  now_ = now;
  if (!paused) return;
  patient_until_ = now + config_.heartbeat_timeout;
  if (island_) island_->on_pause();
  if (upstream_) {
    upstream_->heard = now;
    upstream_->spans_a_pause = true;
  }
  if (coordinator_) coordinator_->on_pause(now, kOwn, config_.heartbeat_timeout);
}

void Election::on_message(Time now, ConnectionId connection, Message message) {
  if (left_) return;
  set_time(now);
  if (upstream_ && connection == upstream_->connection) {
    upstream_->heard = now;
    upstream_->reached = true;
    from_coordinator(std::move(message));
  } else if (const auto address = end_probe(connection)) {
    send(connection, std::nullopt);
    if (const auto* answer = std::get_if<Answer>(&message)) on_answer(*address, *answer);
  } else if (!was_dialled(connection)) {
    const bool is_report = std::holds_alternative<Report>(message);
    from_visitor(connection, std::move(message));
    if (is_report) return flush();  // They are many, and probe() visits every address.
  }
  probe();
  flush();
}

void Election::on_lost(Time now, ConnectionId connection, ConnectionError error,
                       const std::string& detail) {
  if (left_) return;
  set_time(now);
  if (upstream_ && connection == upstream_->connection) {
    lose_upstream(false);
  } else if (const auto address = end_probe(connection)) {
    on_probe_lost(*address, error, {detail});
  } else if (coordinator_) {
    coordinator_->on_gone(now, connection, EventKind::lost, "lost its connection");
  }
  probe();
  flush();
}

void Election::on_heard(Time now, ConnectionId connection) {
  if (left_) return;
  set_time(now);
  if (upstream_ && connection == upstream_->connection) {
    upstream_->heard = now;
  } else if (coordinator_) {
    coordinator_->on_heard(now, connection);
  }
}

void Election::tick(Time now) {
  if (left_) return;
  set_time(now);
  if (upstream_) {
    // A redirect may name an address that cannot be dialled from here. The coordinator there waits
    // one timeout for this island, so most of that must be left for finding a relay.
    const bool untried = upstream_->redirects > 0 && !upstream_->reached;
    if (now - upstream_->heard > config_.heartbeat_timeout / (untried ? 4 : 1)) lose_upstream(true);
  }
  note_hang_ups();
  if (coordinator_) coordinator_->tick(now);
  if (island_ && present_) island_->tick(now);
  probe();
  flush();
}

void Election::set_present(Time now, bool present) {
  set_time(now);
  if (left_ || std::exchange(present_, present) == present) return;
  if (present) {
    patient_until_ = now + config_.heartbeat_timeout;
    coordinator_ ? send_hello() : start_coordinator();
  } else {
    if (upstream_) send(std::exchange(upstream_, std::nullopt)->connection, std::nullopt);
    if (coordinator_)
      coordinator_->on_gone(now, kOwn, EventKind::lost, "has a rank that is silent");
    island_->on_disconnected("a silent rank of this island");
  }
  flush();
}

void Election::withdraw(Time now) {
  set_time(now);
  if (left_ || !present_) return;
  if (upstream_) send(upstream_->connection, Leave{});
  if (coordinator_) coordinator_->on_gone(now, kOwn, EventKind::left, "left");
  set_present(now, false);
}

void Election::leave(Time now) {
  if (std::exchange(left_, true)) return;
  now_ = now;
  if (upstream_) send(upstream_->connection, Leave{});
  if (coordinator_) {
    for (const ConnectionId connection : coordinator_->connections().ids()) {
      if (connection != kOwn) send(connection, Leave{});
    }
  }
  upstream_.reset();
  coordinator_.reset();
}

// Passes messages between the island, the coordinator and the outside until all are quiet.
void Election::flush() {
  for (bool moved = true; moved && !left_;) {
    moved = route_coordinator_sends();
    if (island_ && island_->halted()) return leave(now_);
    if (!island_ || !present_ || (!upstream_ && !coordinator_)) continue;
    if (island_->needs_hello()) {
      send_hello();
      moved = true;
    }
    moved = send_report() || moved;
  }
}

// True if there were any.
bool Election::route_coordinator_sends() {
  auto sends = coordinator_ ? coordinator_->take_sends() : std::vector<Send>();
  for (Send& each : sends) {
    if (each.connection != kOwn) {
      actions_.emplace_back(std::move(each));
    } else if (each.message && present_) {
      from_coordinator(std::move(*each.message));
    }
  }
  return !sends.empty();
}

// True if one was due: something other than measurements has changed, or it is time for a
// heartbeat.
bool Election::send_report() {
  Report report = island_->report();
  last_report_.metrics = report.metrics;
  last_report_.backlogged = report.backlogged;
  if (report == last_report_ && now_ - reported_ < config_.heartbeat_timeout / kBeatsPerTimeout) {
    return false;
  }
  last_report_ = report;
  reported_ = now_;
  if (upstream_) {
    send(upstream_->connection, std::move(report));
  } else {
    coordinator_->on_report(now_, kOwn, std::move(report));
  }
  return true;
}

void Election::send_hello() {
  Hello hello = island_->take_hello();
  hello.run = config_.run;
  hello.peers = peers_;
  hello.known = addresses_.worth_sharing();
  last_report_ = hello.report;
  reported_ = now_;
  if (upstream_) {
    send(upstream_->connection, std::move(hello));
  } else {
    coordinator_->on_hello(now_, kOwn, std::move(hello));
  }
}

void Election::send(ConnectionId connection, std::optional<Message> message) {
  actions_.emplace_back(Send{connection, std::move(message)});
}

ConnectionId Election::dial(const std::string& address) {
  const ConnectionId connection = std::exchange(next_connection_, next_connection_ + 2);
  actions_.emplace_back(Dial{connection, address});
  return connection;
}

void Election::from_coordinator(Message message) {
  std::visit(
      Overloaded{
          [&](View& view) { on_view(std::move(view)); },
          [&](Outcome& outcome) { island_->on_outcome(outcome); },
          [&](Ping& ping) { island_->on_ping(ping); },
          [&](Discard& discard) { island_->on_discard(discard); },
          [&](Refusal& refusal) {
            island_->halt({"refused by the run: " + refusal.reason.text, refusal.reason.cause});
          },
          [&](Leave&) { on_coordinator_left(); },
          [&](Redirect& redirect) { on_redirect(redirect.address); },
          [](auto&) {},
      },
      message);
}

void Election::on_view(View view) {
  if (upstream_) {
    upstream_->redirects = 0;
    upstream_->coordinator = view.coordinator.id;
    addresses_.learn(now_, view.coordinator.address, false);
    if (!upstream_->spans_a_pause) patient_until_ = now_;  // It knows the run's islands again.
  }
  peers_.clear();
  // An active island expects only active ones. Any other may be left with only others like it.
  const IslandView* own = view.find(config_.self.id);
  const bool active = own != nullptr && own->role == Role::active;
  for (const IslandView& other : view.islands) {
    if (other.id == config_.self.id || other.addresses.empty()) continue;
    addresses_.learn(now_, other.addresses.front(), false);
    if (other.role == Role::active || !active) {
      peers_.push_back({other.id, other.name, other.addresses.front(),
                        other.accepts || other.id == view.coordinator.id});
    }
  }
  island_->on_view(std::move(view));
}

void Election::on_coordinator_left() {
  const auto host = std::ranges::find(peers_, upstream_->coordinator, &Peer::id);
  if (host != peers_.end()) island_->log(event_of(EventKind::left, host->name + " left"));
  lose_upstream(true);
}

void Election::on_redirect(const std::string& address) {
  const int redirects = upstream_->redirects + 1;
  if (redirects > kMaxRedirects || address.empty() || address == config_.self.address) {
    lose_upstream(false);
  } else {
    follow(address, redirects);
  }
}

// A visitor is whoever has dialled this process.
void Election::from_visitor(ConnectionId connection, Message message) {
  const auto drop = [&](EventKind kind, const std::string& how) {
    if (coordinator_) coordinator_->on_gone(now_, connection, kind, how);
    send(connection, std::nullopt);
  };
  std::visit(Overloaded{
                 [&](Probe& probe) {
                   if (config_.serves_any_run && vacant()) serve(probe.run);
                   if (probe.run == config_.run && probe.from) {
                     addresses_.learn(now_, probe.from->address, true);
                   }
                   reply(connection, answer());
                 },
                 [&](Hello& hello) {
                   if (turn_away(connection, hello.run)) return;
                   for (const std::string& address : hello.known)
                     addresses_.learn(now_, address, false);
                   coordinator_->on_hello(now_, connection, std::move(hello));
                 },
                 [&](StatusRequest& request) {
                   if (turn_away(connection, request.run.empty() ? config_.run : request.run))
                     return;
                   RunStatus status = coordinator_->on_request(now_, request);
                   status.run = config_.run;
                   reply(connection, std::move(status));
                 },
                 [&](Report& report) {
                   if (coordinator_) coordinator_->on_report(now_, connection, std::move(report));
                 },
                 [&](Leave&) { drop(EventKind::left, "left"); },
                 [&](auto&) { drop(EventKind::lost, "spoke out of turn"); },
             },
             message);
}

// A new coordinator, because the orders and events of one run are not another's.
void Election::serve(const std::string& run) {
  if (std::exchange(config_.run, run) != run) start_coordinator();
}

void Election::reply(ConnectionId connection, Message last) {
  send(connection, std::move(last));
  send(connection, std::nullopt);
}

// Refuses or redirects a visitor that wants a coordinator which is not here. True if it did.
bool Election::turn_away(ConnectionId connection, const std::string& run) {
  if (run != config_.run) {
    reply(connection, Refusal{{"this coordinator serves the run " + config_.run + ", not " + run,
                               Cause::other_run}});
  } else if (!coordinator_) {
    reply(connection, Redirect{upstream_ ? upstream_->address : ""});
  }
  return run != config_.run || !coordinator_;
}

void Election::start_coordinator() {
  if (island_ && !island_->view() && !config_.holds_seed) return;  // It has not found the run yet.
  CoordinatorInfo self = config_.self;
  self.accepts = self.standalone || (island_ && island_->report().accepts);
  coordinator_ = std::make_unique<Coordinator>(self, mix(self.id, ++coordinators_started_));
  addresses_.restart();
  if (island_) send_hello();
}

void Election::follow(const std::string& address, int redirects) {
  if (upstream_) send(upstream_->connection, std::nullopt);
  if (coordinator_) {
    flush();
    if (left_) return;
    for (const ConnectionId connection : coordinator_->connections().ids()) {
      if (connection != kOwn) reply(connection, Redirect{address});
    }
    coordinator_.reset();
  }
  addresses_.learn(now_, address, false);
  if (!present_) return;
  island_->on_disconnected("the coordinator at " + address);
  upstream_ = {dial(address), address, now_, redirects};
  send_hello();
}

void Election::lose_upstream(bool coordinator_is_gone) {
  const Upstream lost = *std::exchange(upstream_, std::nullopt);
  send(lost.connection, std::nullopt);
  if (coordinator_is_gone) {
    std::erase_if(peers_, [&](const Peer& peer) { return peer.id == lost.coordinator; });
  }
  island_->on_disconnected("a coordinator, after losing the one at " + lost.address);
  start_coordinator();
}

// Looks for other coordinators, unless this process follows one.
void Election::probe() {
  if (upstream_ || left_) return;
  addresses_.forget_long_dead(now_);
  for (const auto& [address, connection] :
       addresses_.end_probes_begun_before(now_ - config_.heartbeat_timeout)) {
    send(connection, std::nullopt);
    on_probe_lost(address, ConnectionError::unreachable, {"no answer"});
  }
  const bool eager = !coordinator_ || coordinator_->connections().awaits_anyone();
  for (const std::string& address : addresses_.take_due(now_, eager)) {
    if (coordinator_ && coordinator_->has_island_at(address)) continue;
    const ConnectionId connection = dial(address);
    addresses_.begin_probe(address, connection);
    send(connection,
         Probe{config_.run, coordinator_ ? std::optional(coordinator_->info()) : std::nullopt});
  }
}

std::optional<std::string> Election::end_probe(ConnectionId connection) {
  return was_dialled(connection) ? addresses_.end_probe(connection) : std::nullopt;
}

Answer Election::answer() const {
  Answer answer{.run = config_.run, .id = config_.self.id};
  if (coordinator_) answer.hosting = coordinator_->info();
  if (upstream_) {
    answer.follows.push_back(upstream_->address);
    if (island_->view()) answer.follows.push_back(island_->view()->coordinator.address);
  }
  return answer;
}

void Election::on_answer(const std::string& address, const Answer& answer) {
  if (answer.run != config_.run) {
    on_probe_lost(address, ConnectionError::rejected,
                  {"it serves the run " + answer.run + ", not " + config_.run + " (ZEROBAND_RUN)",
                   Cause::other_run});
    return;
  }
  if (is_relayed(address) && answer.id == config_.self.id) {
    return addresses_.on_no_answer(now_, address, ConnectionError::unreachable);
  }
  note_dead(address, answer.id);
  const Time rival_since = addresses_.on_answer(address).value_or(now_);
  if (upstream_ || answer.id == config_.self.id) return;
  for (const std::string& next : answer.follows) {
    if (!addresses_.may_be_alive(next)) addresses_.learn(now_, next, true);
  }
  if (!answer.follows.empty() && !is_relayed(address) && !addresses_.may_be_alive(via(address)) &&
      now_ - addresses_.note_follower(now_, address) >=
          std::min(kWaitForDirectContact, config_.heartbeat_timeout / 4)) {
    addresses_.learn(now_, via(address), true);
  }
  if (!answer.hosting || !island_) return;
  // A lower-ranked coordinator that stays where it is cannot dial this one, which must go to it.
  const bool stays = now_ - rival_since > config_.heartbeat_timeout / 2;
  if (!coordinator_ || prevails(*answer.hosting, coordinator_->info()) || stays) {
    follow(address, 0);
  } else {
    addresses_.note_rival(address, rival_since);
  }
}

void Election::on_probe_lost(const std::string& address, ConnectionError error,
                             const Reason& detail) {
  addresses_.on_no_answer(now_, address, error);
  if (error != ConnectionError::unreachable) note_dead(address, 0);
  // Only an island that has never found the run needs to tell its user.
  if (!island_ || island_->view() || coordinator_ || upstream_) return;
  const std::string problem = "the coordinator at " + address + ": " + detail.text;
  const size_t rejected = addresses_.rejected_seeds();
  const bool rejects = error == ConnectionError::rejected && addresses_.is_seed(address);
  if (rejects && rejected == std::set(config_.seeds.begin(), config_.seeds.end()).size()) {
    island_->halt({"cannot use " + problem, detail.cause});
  } else if (rejects || rejected == 0) {  // A rejection says more than a silence.
    island_->on_disconnected(problem);
  }
}

// An awaited island that used to accept connections is dead if its address no longer leads to it.
// After a pause that proves too little: the run may have moved on to islands never seen here.
void Election::note_dead(const std::string& address, Id answered_by) {
  if (!coordinator_ || now_ < patient_until_) return;
  for (const Peer& peer : coordinator_->connections().awaited()) {
    if (peer.address == address && peer.accepts && peer.id != answered_by) {
      coordinator_->on_dead(peer.id);
    }
  }
}

// An awaited island that only dials out cannot be probed. But if it has closed its links to this
// one and stays away, it is dead, or has gone on under a coordinator that does not know this one.
void Election::note_hang_ups() {
  if (!coordinator_ || !island_ || now_ < patient_until_) return;
  const std::vector<Id>& hung_up = island_->links().hung_up;
  for (const Peer& peer : coordinator_->connections().awaited()) {
    if (!peer.accepts && std::ranges::binary_search(hung_up, peer.id)) {
      coordinator_->on_dead(peer.id);
    }
  }
}

}  // namespace zeroband
