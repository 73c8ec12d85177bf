#include "membership/connections.h"

#include "membership/admission.h"

namespace zeroband {
namespace {

constexpr size_t kMaxIslands = 1024;
constexpr size_t kRememberedIslands = 256;

}  // namespace

void Connections::on_hello(ConnectionId connection, Hello hello) {
  std::string flaw = flaw_in(hello);
  const IslandRecord* known = roster_.find(connection);
  if (known != nullptr && known->profile.id != hello.profile.id) flaw = "it changed its identity";
  if (known == nullptr && roster_.islands.size() + contenders_.size() >= kMaxIslands) {
    flaw = "a run has at most " + std::to_string(kMaxIslands) + " islands";
  }
  if (!flaw.empty()) {
    if (known != nullptr) remove(*known);
    send_refusal(connection, hello.profile.name, {flaw});
    return;
  }
  std::erase_if(contenders_, [&](const Contender& each) { return each.connection == connection; });
  contenders_.push_back({connection, std::move(hello)});
}

void Connections::on_contender_report(ConnectionId connection, Report report) {
  const auto contender = std::ranges::find(contenders_, connection, &Contender::connection);
  if (contender == contenders_.end() || !plausible(report)) return;
  contender->hello.report = std::move(report);
  outbox_.send(connection, Ping{0, "the earlier island of this name to time out"});
}

// A name in use may belong to an earlier launch of the same island, whose death is not known yet.
// So its holder is pinged: if it answers the contender is refused, and if it times out, enrolled.
std::vector<Outcome> Connections::settle_contenders(Time now) {
  std::vector<Outcome> outcomes;
  for (Contender& contender : std::exchange(contenders_, {})) {
    const Profile& profile = contender.hello.profile;
    const auto holder = std::ranges::find(roster_.islands, profile.name, &IslandRecord::name);
    if (holder == roster_.islands.end() || holder->profile.id == profile.id) {
      std::ranges::move(contender.hello.outcomes, std::back_inserter(outcomes));
      enrol(now, contender.connection, std::move(contender.hello));
    } else if (contender.challenge != 0 && holder->report().seen >= contender.challenge) {
      send_refusal(contender.connection, profile.name,
                   {"a live island already has the name " + profile.name +
                    "; give each its own ZEROBAND_ISLAND"});
    } else {
      if (contender.challenge == 0) {
        contender.challenge = outbox_.next_serial();
        outbox_.send(holder->connection, Ping{contender.challenge, ""});
      }
      contenders_.push_back(std::move(contender));
    }
  }
  return outcomes;
}

IslandRecord& Connections::add(ConnectionId connection, Profile profile, bool was_active) {
  for (const IslandRecord* stale :
       roster_.select([&](const IslandRecord& other) { return other.profile.id == profile.id; })) {
    outbox_.close(stale->connection);
    remove(*stale);
  }
  IslandRecord& island = roster_.islands.emplace_back(connection, std::move(profile), was_active);
  for (const auto& [name, index] : former_indices_) {
    if (name == island.name()) island.view.index = index;
  }
  return island;
}

// An island says hello again, over the same connection, whenever it has a new offer.
void Connections::enrol(Time now, ConnectionId connection, Hello hello) {
  IslandRecord* known = roster_.find(connection);
  IslandRecord& island =
      known != nullptr ? *known : add(connection, std::move(hello.profile), hello.report.active);
  if (hello.offer) island.set_offer(std::move(*hello.offer), outbox_.next_serial());
  if (island.offer && !hello.layouts.empty()) {
    Layouts layouts;
    for (Layout& layout : hello.layouts) {
      const Id id = identify(island.offer->model, layout);
      layouts.emplace(id, std::move(layout));
    }
    island.download_layouts = std::make_shared<Layouts>(std::move(layouts));
  }
  island.set_report(std::move(hello.report));
  island.peers = std::move(hello.peers);
  island.heard = island.operation_since = now;
  std::erase_if(awaited_,
                [&](const auto& entry) { return entry.second.peer.name == island.name(); });
  std::erase(departed_, island.profile.id);
  // A new coordinator gathers the peers of the running islands that reach it.
  if (!roster_.started && (island.report().active || island.report().live)) {
    await_peers_of(island, now);
  }
}

bool Connections::on_gone(ConnectionId connection, EventKind kind, const std::string& how) {
  std::erase_if(contenders_, [&](const Contender& each) { return each.connection == connection; });
  const IslandRecord* island = roster_.find(connection);
  if (island == nullptr) return false;
  roster_.log(kind, island->name() + " " + how);
  remove(*island);
  return true;
}

void Connections::refuse(const IslandRecord& island, const Reason& reason) {
  send_refusal(island.connection, island.name(), reason);
  remove(island);
}

void Connections::remove(const IslandRecord& island) {
  roster_.redo = roster_.redo || island.view.taking_part;
  departed_.push_back(island.profile.id);
  former_indices_.emplace_back(island.name(), island.view.index);
  if (departed_.size() > kRememberedIslands) departed_.pop_front();
  if (former_indices_.size() > kRememberedIslands) former_indices_.pop_front();
  roster_.islands.remove_if([&](const IslandRecord& each) { return &each == &island; });
}

void Connections::send_refusal(ConnectionId connection, const std::string& name,
                               const Reason& reason) {
  roster_.log(EventKind::refused, name + " was refused: " + reason.text);
  outbox_.send(connection, Refusal{reason});
  outbox_.close(connection);
}

bool Connections::expire(Time now) {
  const Islands silent = roster_.select(
      [&](const IslandRecord& island) { return now - island.heard > island.heartbeat_timeout(); });
  for (const IslandRecord* island : silent) {
    outbox_.close(island->connection);
    roster_.log(EventKind::lost, island->name() + " was silent for ZEROBAND_HEARTBEAT_TIMEOUT");
    remove(*island);
  }
  const size_t missing = std::erase_if(awaited_, [&](const auto& entry) {
    if (now < entry.second.deadline) return false;
    roster_.log(EventKind::lost, entry.second.peer.name + " was lost with the last coordinator");
    departed_.push_back(entry.first);
    return true;
  });
  return !silent.empty() || missing != 0;
}

void Connections::await_peers_of(const IslandRecord& island, Time now) {
  for (const Peer& peer : island.peers) await(peer, now + island.heartbeat_timeout());
}

void Connections::await(const Peer& peer, Time deadline) {
  if (!awaited_.contains(peer.id) && awaited_.size() < kMaxIslands &&
      std::ranges::find(departed_, peer.id) == departed_.end() &&
      std::ranges::find(roster_.islands, peer.name, &IslandRecord::name) == roster_.islands.end()) {
    awaited_.emplace(peer.id, Awaited{peer, deadline});
  }
}

void Connections::stop_awaiting(Id island) {
  const auto found = awaited_.find(island);
  if (found != awaited_.end()) found->second.deadline = Time::min();
}

void Connections::reset(Time now, ConnectionId own, Time hold) {
  for (auto& [id, entry] : awaited_) entry.deadline = std::max(entry.deadline, now + hold);
  for (const IslandRecord* island :
       roster_.select([&](const IslandRecord& each) { return each.connection != own; })) {
    const Peer peer{island->profile.id, island->name(), island->profile.addresses.front(), false};
    outbox_.close(island->connection);
    remove(*island);
    std::erase(departed_, peer.id);
    await(peer, now + hold);
  }
  for (IslandRecord& island : roster_.islands) island.heard = island.operation_since = now;
  roster_.transfer.reset();
  roster_.state_since = now;
}

bool Connections::has_had(const std::string& name) const {
  return std::ranges::any_of(former_indices_, [&](const auto& each) { return each.first == name; });
}

std::vector<Peer> Connections::awaited() const {
  std::vector<Peer> peers;
  peers.reserve(awaited_.size());
  for (const auto& [id, entry] : awaited_) peers.push_back(entry.peer);
  return peers;
}

std::vector<ConnectionId> Connections::ids() const {
  std::vector<ConnectionId> all;
  for (const IslandRecord& island : roster_.islands) all.push_back(island.connection);
  for (const Contender& contender : contenders_) all.push_back(contender.connection);
  return all;
}

}  // namespace zeroband
