#include "control_network.h"

#include "protocol/json.h"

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
}

void ControlNetwork::act(size_t slot, const Action& action) {
  Host& host = hosts_.at(slot);
  if (const auto* dial = std::get_if<Dial>(&action)) {
    // "seed" belongs to the standalone coordinator, or else to the first island.
    const Conditions& conditions = environment_.conditions;
    const size_t seed = conditions.standalone ? conditions.islands : 0;
    const auto made = host.connections[dial->connection] = std::make_shared<std::array<End, 2>>();
    made->front() = {slot, host.process, dial->connection};
    made->back() = {dial->address == "seed" ? seed : slot_of(dial->address)};
    return establish(made, 1ms + environment_.network_delay());
  }
  const auto& [id, message] = std::get<Send>(action);
  const auto found = host.connections.find(id);
  if (found == host.connections.end() || (message && tap && !tap(slot, *message))) return;
  ++messages;
  send(found->second, id, message ? serialise(*message) : "");
  if (message) return;
  found->second->at(side_of(id)).closed = true;
  host.connections.erase(found);
}

void ControlNetwork::establish(const Connection& connection, Time delay) {
  environment_.clock.after(delay, *connection->front().process, [this, connection] {
    auto& [dialler, acceptor] = *connection;
    if (dialler.closed) return;
    if (!environment_.may_dial(dialler.slot, acceptor.slot)) return establish(connection, kTick);
    const auto found = hosts_.find(acceptor.slot);
    if (found == hosts_.end()) return lose(dialler, ConnectionError::no_server);
    Host& host = found->second;
    if (environment_.clock.frozen(*host.process)) return establish(connection, kTick);
    acceptor.process = host.process;
    acceptor.id = host.last_visitor += 2;
    host.connections[acceptor.id] = connection;
    schedule(connection, 1, environment_.now());
  });
}

void ControlNetwork::send(const Connection& connection, ConnectionId from, std::string text) {
  const size_t to = 1 - side_of(from);
  if (connection->at(to).closed) return;
  const Time due = environment_.now() + environment_.network_delay();
  connection->at(to).inbox.push_back({due, std::move(text)});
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
  if (!environment_.passes(connection->at(1 - to).slot, end.slot)) {
    return schedule(connection, to, environment_.now() + kTick);
  }
  const std::string text = std::move(end.inbox.front().text);
  end.inbox.erase(end.inbox.begin());
  if (text.empty()) return lose(end, ConnectionError::unreachable);
  schedule(connection, to, environment_.now());
  hosts_.at(end.slot).handlers.on_message(end.id, parse<Message>(text).value());
}

void ControlNetwork::lose(End& end, ConnectionError error) {
  end.closed = true;
  Host& host = hosts_.at(end.slot);
  host.connections.erase(end.id);
  host.handlers.on_lost(end.id, error);
}

}  // namespace zeroband::simulation
