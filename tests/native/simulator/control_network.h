// The connections between islands and coordinators. Each is ordered, and carries JSON.
#pragma once

#include "environment.h"
#include "membership/election.h"

namespace zeroband::simulation {

class ControlNetwork {
 public:
  struct Handlers {
    std::function<void(ConnectionId, Message)> on_message;
    std::function<void(ConnectionId, ConnectionError)> on_lost;
    std::function<void(ConnectionId)> on_heard;
    std::function<std::string()> followed;  // Where it leads those that use it as a relay.
  };

  explicit ControlNetwork(Environment& environment) : environment_(environment) {}

  void listen(size_t slot, Process& process, Handlers handlers);
  // A killed process's connections are closed by its kernel; after a power cut they fall silent.
  void remove(size_t slot, bool power_cut);
  void act(size_t slot, const Action& action);

  uint64_t messages = 0;
  // Sees each message as it is sent; false drops it.
  std::function<bool(size_t from, const Message&)> tap;

 private:
  struct Packet {
    Time due;
    std::string text;  // Empty closes the connection.
    Time crossing{};   // What is left of the time that a long message takes.
  };
  struct End {
    size_t slot = 0;
    Process* process = nullptr;  // Null until the connection has been accepted.
    ConnectionId id = 0;
    bool closed = false;
    std::vector<Packet> inbox;
    bool delivering = false;
    std::vector<Hop> hops;  // On the way here.
  };
  using Connection = std::shared_ptr<std::array<End, 2>>;  // The dialler first.
  struct Host {
    Process* process;
    Handlers handlers;
    ConnectionId last_visitor = 0;
    std::map<ConnectionId, Connection> connections;
  };

  void establish(const Connection& connection, const std::string& address, Time delay);
  void route(const Connection& connection, const std::string& dialled);
  void send(const Connection& connection, ConnectionId from, std::string text, Time crossing = {});
  void schedule(const Connection& connection, size_t to, Time earliest);
  void deliver(const Connection& connection, size_t to);
  void note_life(const End& end);
  void lose(End& end, ConnectionError error);

  Environment& environment_;
  std::map<size_t, Host> hosts_;  // By slot.
};

}  // namespace zeroband::simulation
