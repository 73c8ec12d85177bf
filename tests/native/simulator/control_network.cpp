#include "control_network.h"

#include "protocol/json.h"
#include "violation.h"

namespace zeroband::simulation {
namespace {

// Connections that a process has dialled have odd ids.
size_t side_of(ConnectionId id) { return id % 2 == 1 ? 0 : 1; }

}  // namespace

void ControlNetwork::listen(size_t slot, Process& process, Handlers handlers) {
  hosts_.emplace(slot, Host{&process, std::move(handlers)});
}

void ControlNetwork::remove(size_t slot, bool power_cut) {
  for (const auto& [id, connection] : hosts_.at(slot).connections) {
    connection->at(side_of(id)).closed = true;
    power_cut ? connection->at(1 - side_of(id)).inbox.clear() : send(connection, id, "");
  }
  hosts_.erase(slot);
  if (power_cut) return;
  for (const auto& [other, host] : hosts_) {
    for (const auto& [id, connection] : host.connections) {
      End& end = connection->at(side_of(id));
      if (std::ranges::find(end.hops, slot, &Hop::slot) == end.hops.end()) continue;
      environment_.clock.after(environment_.network_delay(), *host.process,
                               [this, connection, &end] {
                                 if (!end.closed) lose(end, ConnectionError::unreachable);
                               });
    }
  }
}

void ControlNetwork::act(size_t slot, const Action& action) {
  Host& host = hosts_.at(slot);
  if (const auto* dial = std::get_if<Dial>(&action)) {
    const auto made = host.connections[dial->connection] = std::make_shared<std::array<End, 2>>();
    made->front() = {slot, host.process, dial->connection};
    return establish(made, dial->address, 1ms + environment_.network_delay());
  }
  const auto& [id, message] = std::get<Send>(action);
  const auto found = host.connections.find(id);
  if (found == host.connections.end() || (message && tap && !tap(slot, *message))) return;
  ++messages;
  if (const auto* outcome = message ? std::get_if<Outcome>(&*message) : nullptr) {
    environment_.reference.note_work(outcome->state);
  }
  const auto* hello = message ? std::get_if<Hello>(&*message) : nullptr;
  const bool is_long = hello != nullptr && hello->offer;
  send(found->second, id, message ? serialise(*message) : "",
       is_long ? environment_.hello_times[slot] : 0ms);
  if (message) return;
  found->second->at(side_of(id)).closed = true;
  host.connections.erase(found);
}

void ControlNetwork::establish(const Connection& connection, const std::string& address,
                               Time delay) {
  environment_.clock.after(delay, *connection->front().process,
                           [this, connection, address] { route(connection, address); });
}

void ControlNetwork::route(const Connection& connection, const std::string& dialled) {
  auto& [dialler, acceptor] = *connection;
  if (dialler.closed) return;
  std::vector<Hop> hops;
  for (std::string address = dialled;;) {
    const bool relayed = is_relayed(address);
    const size_t from = hops.empty() ? dialler.slot : hops.back().slot;
    const size_t to = environment_.slot_at(address.substr(relayed ? kVia.size() : 0));
    if (!environment_.may_dial(from, to)) return establish(connection, dialled, kTick);
    const auto found = hosts_.find(to);
    if (found == hosts_.end())
      return lose(dialler,
                  hops.empty() ? ConnectionError::no_server : ConnectionError::unreachable);
    Host& host = found->second;
    if (environment_.clock.frozen(*host.process)) return establish(connection, dialled, kTick);
    if (!relayed) {
      acceptor.slot = to;
      acceptor.process = host.process;
      acceptor.id = host.last_visitor += 2;
      dialler.hops.assign(hops.rbegin(), hops.rend());
      acceptor.hops = std::move(hops);
      host.connections[acceptor.id] = connection;
      return schedule(connection, 1, environment_.now());
    }
    require(std::ranges::find(hops, to, &Hop::slot) == hops.end(), "relays lead in a circle");
    hops.push_back({to, host.process});
    address = host.handlers.followed();
    if (address.empty()) return lose(dialler, ConnectionError::unreachable);
  }
}

void ControlNetwork::send(const Connection& connection, ConnectionId from, std::string text,
                          Time crossing) {
  const size_t to = 1 - side_of(from);
  if (connection->at(to).closed) return;
  const Time due = environment_.now() + environment_.network_delay();
  connection->at(to).inbox.push_back({due, std::move(text), crossing});
  schedule(connection, to, due);
}

void ControlNetwork::schedule(const Connection& connection, size_t to, Time earliest) {
  End& end = connection->at(to);
  if (end.process == nullptr || end.inbox.empty() || std::exchange(end.delivering, true)) return;
  environment_.clock.at(std::max(earliest, end.inbox.front().due), *end.process,
                        [this, connection, to] { deliver(connection, to); });
}

void ControlNetwork::deliver(const Connection& connection, size_t to) {
  End& end = connection->at(to);
  end.delivering = false;
  if (end.closed || end.inbox.empty()) return;
  const End& sender = connection->at(1 - to);
  if (!environment_.passes(sender.slot, end.hops, end.slot)) {
    return schedule(connection, to, environment_.now() + kTick);
  }
  // As in ControlDriver, part of a message counts as life, and its sender is pinged meanwhile.
  if (Time& crossing = end.inbox.front().crossing; crossing > 0ms) {
    crossing -= kTick;
    note_life(end);
    if (environment_.passes(end.slot, sender.hops, sender.slot)) note_life(sender);
    return schedule(connection, to, environment_.now() + kTick);
  }
  const std::string text = std::move(end.inbox.front().text);
  end.inbox.erase(end.inbox.begin());
  if (text.empty()) return lose(end, ConnectionError::unreachable);
  schedule(connection, to, environment_.now());
  hosts_.at(end.slot).handlers.on_message(end.id, parse<Message>(text).value());
}

void ControlNetwork::note_life(const End& end) {
  if (end.closed) return;
  environment_.clock.after(0ms, *end.process, [this, slot = end.slot, id = end.id] {
    hosts_.at(slot).handlers.on_heard(id);
  });
}

void ControlNetwork::lose(End& end, ConnectionError error) {
  end.closed = true;
  Host& host = hosts_.at(end.slot);
  host.connections.erase(end.id);
  host.handlers.on_lost(end.id, error);
}

}  // namespace zeroband::simulation
