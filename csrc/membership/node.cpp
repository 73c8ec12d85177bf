#include "membership/node.h"

namespace zeroband {
namespace {

constexpr int kMaxRedirects = 3;

}  // namespace

Node::Node(NodeConfig config, std::optional<Member> member, Time now)
    : config_(std::move(config)), member_(std::move(member)), now_(now) {
  for (const std::string& seed : config_.seeds) contacts_[seed].seed = true;
  if (member_) member_->on_disconnected("a coordinator at " + list_of(config_.seeds));
  if (config_.holds_seed) host();
  probe();
  flush();
}

// Notices that this process was itself stopped, before it acts on anything that it was sent.
void Node::observe(Time now) {
  const bool paused = now - now_ > config_.heartbeat_timeout / 2;
  now_ = now;
  if (!paused) return;
  patient_until_ = now + config_.heartbeat_timeout;
  if (member_) member_->on_pause();
  if (upstream_) {
    upstream_->heard = now;
    upstream_->spans_a_pause = true;
  }
  if (coordinator_) coordinator_->on_pause(now, kOwn, config_.heartbeat_timeout);
}

void Node::on_message(Time now, ConnectionId connection, Message message) {
  if (left_) return;
  observe(now);
  if (upstream_ && connection == upstream_->connection) {
    upstream_->heard = now;
    from_coordinator(std::move(message));
  } else if (const auto address = probed_over(connection)) {
    contacts_[*address].connection = 0;
    send(connection, std::nullopt);
    if (const auto* answer = std::get_if<Answer>(&message)) on_answer(*address, *answer);
  } else if (connection % 2 == 0) {
    from_visitor(connection, std::move(message));
  }
  probe();
  flush();
}

void Node::on_lost(Time now, ConnectionId connection, Loss loss, const std::string& detail) {
  if (left_) return;
  observe(now);
  if (upstream_ && connection == upstream_->connection) {
    lose_upstream(false);
  } else if (const auto address = probed_over(connection)) {
    contacts_[*address].connection = 0;
    on_probe_lost(*address, loss, detail);
  } else if (coordinator_) {
    coordinator_->on_gone(now, connection, "lost its connection");
  }
  probe();
  flush();
}

void Node::tick(Time now) {
  if (left_) return;
  observe(now);
  if (upstream_ && now - upstream_->heard > config_.heartbeat_timeout) lose_upstream(true);
  if (coordinator_) coordinator_->tick(now);
  if (member_ && present_) member_->tick(now);
  probe();
  flush();
}

void Node::set_present(Time now, bool present) {
  observe(now);
  if (left_ || std::exchange(present_, present) == present) return;
  if (present) {
    patient_until_ = now + config_.heartbeat_timeout;
    coordinator_ ? introduce() : host();
  } else {
    if (upstream_) send(std::exchange(upstream_, std::nullopt)->connection, std::nullopt);
    if (coordinator_) coordinator_->on_gone(now, kOwn, "has a rank that is silent");
    member_->on_disconnected("a silent rank of this island");
  }
  flush();
}

void Node::leave(Time now) {
  if (std::exchange(left_, true)) return;
  now_ = now;
  if (upstream_) send(upstream_->connection, Leave{});
  if (coordinator_) {
    for (const ConnectionId connection : coordinator_->connections()) {
      if (connection != kOwn) send(connection, Leave{});
    }
  }
  upstream_.reset();
  coordinator_.reset();
}

void Node::send(ConnectionId connection, std::optional<Message> message) {
  actions_.emplace_back(Letter{connection, std::move(message)});
}

// True if the coordinator had any.
bool Node::deliver_letters() {
  auto letters = coordinator_ ? coordinator_->take_letters() : std::vector<Letter>();
  for (Letter& letter : letters) {
    if (letter.connection != kOwn) {
      actions_.emplace_back(std::move(letter));
    } else if (letter.message && present_) {
      from_coordinator(std::move(*letter.message));
    }
  }
  return !letters.empty();
}

// Passes messages between the member, the coordinator and the outside until all are quiet.
void Node::flush() {
  for (bool moved = true; moved && !left_;) {
    moved = deliver_letters();
    if (member_ && member_->halted()) return leave(now_);
    if (!member_ || !present_ || (!upstream_ && !coordinator_)) continue;
    if (member_->needs_hello()) {
      introduce();
      moved = true;
    }
    Report report = member_->report();
    last_report_.figures = report.figures;
    if (report == last_report_ && now_ - reported_ < config_.heartbeat_timeout / kBeatsPerTimeout) {
      continue;
    }
    last_report_ = report;
    reported_ = now_;
    moved = true;
    if (upstream_) {
      send(upstream_->connection, std::move(report));
    } else {
      coordinator_->on_report(now_, kOwn, std::move(report));
    }
  }
}

void Node::from_coordinator(Message message) {
  std::visit(Overloaded{
                 [&](View& view) { on_view(std::move(view)); },
                 [&](Outcome& outcome) { member_->on_outcome(outcome); },
                 [&](Ping& ping) { member_->on_ping(ping); },
                 [&](Discard& discard) { member_->on_discard(discard); },
                 [&](Refusal& refusal) { member_->halt("refused by the run: " + refusal.reason); },
                 [&](Leave&) { lose_upstream(true); },
                 [&](Redirect& redirect) {
                   const int redirects = upstream_->redirects + 1;
                   if (redirects > kMaxRedirects || redirect.address.empty() ||
                       redirect.address == config_.self.address) {
                     lose_upstream(false);
                   } else {
                     follow(redirect.address, redirects);
                   }
                 },
                 [](auto&) {},
             },
             message);
}

void Node::on_view(View view) {
  if (upstream_) {
    upstream_->redirects = 0;
    upstream_->host = view.host.id;
    learn(view.host.address, false);
    if (!upstream_->spans_a_pause) patient_until_ = now_;  // It knows the run's islands again.
  }
  peers_.clear();
  // An island that is out of step may be left with only others like it.
  const Place* own = view.find(config_.self.id);
  const bool active = own != nullptr && own->role == Role::active;
  for (const Place& place : view.places) {
    if (place.id == config_.self.id || place.addresses.empty()) continue;
    learn(place.addresses.front(), false);
    if (place.role == Role::active || !active) {
      peers_.push_back({place.id, place.name, place.addresses.front(),
                        place.accepts || place.id == view.host.id});
    }
  }
  member_->on_view(std::move(view));
}

void Node::reply(ConnectionId connection, Message last) {
  send(connection, std::move(last));
  send(connection, std::nullopt);
}

bool Node::turns_away(ConnectionId connection, const std::string& run) {
  if (run != config_.run) {
    reply(connection, Refusal{"this coordinator serves the run " + config_.run + ", not " + run});
  } else if (!coordinator_) {
    reply(connection, Redirect{upstream_ ? upstream_->address : ""});
  }
  return run != config_.run || !coordinator_;
}

void Node::from_visitor(ConnectionId connection, Message message) {
  std::visit(Overloaded{
                 [&](Probe& probe) {
                   if (config_.serves_any_run && vacant()) config_.run = probe.run;
                   if (probe.run == config_.run && probe.from) learn(probe.from->address, true);
                   reply(connection, answer());
                 },
                 [&](Hello& hello) {
                   if (turns_away(connection, hello.run)) return;
                   for (const std::string& address : hello.known) learn(address, false);
                   coordinator_->on_hello(now_, connection, std::move(hello));
                 },
                 [&](Inquiry& inquiry) {
                   if (turns_away(connection, inquiry.run.empty() ? config_.run : inquiry.run))
                     return;
                   Survey survey = coordinator_->survey(now_);
                   survey.run = config_.run;
                   reply(connection, std::move(survey));
                 },
                 [&](Report& report) {
                   if (coordinator_) coordinator_->on_report(now_, connection, std::move(report));
                 },
                 [&](auto& other) {
                   const bool leaves = std::is_same_v<decltype(other), Leave&>;
                   if (coordinator_) {
                     coordinator_->on_gone(now_, connection, leaves ? "left" : "spoke out of turn");
                   }
                   send(connection, std::nullopt);
                 },
             },
             message);
}

void Node::host() {
  if (member_ && !member_->view() && !config_.holds_seed) return;  // It has not found the run yet.
  Host self = config_.self;
  self.accepts = self.standalone || (member_ && member_->report().accepts);
  coordinator_.emplace(self, mix(self.id, ++hostings_), now_);
  for (auto& [address, contact] : contacts_) {
    contact.probed = Time::min() / 2;
    contact.rival_since.reset();
  }
  if (member_) introduce();
}

void Node::follow(const std::string& address, int redirects) {
  if (upstream_) send(upstream_->connection, std::nullopt);
  if (coordinator_) {
    flush();
    if (left_) return;
    for (const ConnectionId connection : coordinator_->connections()) {
      if (connection == kOwn) continue;
      send(connection, Redirect{address});
      send(connection, std::nullopt);
    }
    coordinator_.reset();
  }
  learn(address, false);
  if (!present_) return;
  member_->on_disconnected("the coordinator at " + address);
  upstream_ = {dial(address), address, now_, redirects};
  introduce();
}

void Node::lose_upstream(bool host_is_gone) {
  const Upstream lost = *std::exchange(upstream_, std::nullopt);
  send(lost.connection, std::nullopt);
  if (host_is_gone) std::erase_if(peers_, [&](const Peer& peer) { return peer.id == lost.host; });
  member_->on_disconnected("a coordinator, after losing the one at " + lost.address);
  host();
}

void Node::introduce() {
  Hello hello = member_->hello();
  hello.run = config_.run;
  hello.peers = peers_;
  for (const auto& [address, contact] : contacts_) {
    if (contact.seed || !contact.dead_since) hello.known.push_back(address);
  }
  last_report_ = hello.report;
  reported_ = now_;
  if (upstream_) {
    send(upstream_->connection, std::move(hello));
  } else {
    coordinator_->on_hello(now_, kOwn, std::move(hello));
  }
}

}  // namespace zeroband
