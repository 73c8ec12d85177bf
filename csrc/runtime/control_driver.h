// Gives an election its sockets and its clock.
#pragma once

#include <random>

#include "membership/election.h"
#include "transport/message_connection.h"

namespace zeroband {

class ControlDriver {
 public:
  static constexpr size_t kMaxSilentPeers = 128;
  static constexpr size_t kMaxConnections = 4096;

  // `after` runs whenever the election may have changed.
  ControlDriver(Loop& loop, const Network& network, Election& election,
                std::function<void()> after);

  void accept(const Opened& opened);
  // Carries out the election's actions.
  void flush();
  // Nothing that the election has said is still on its way.
  [[nodiscard]] bool drained() const;
  void close_all();

 private:
  struct Entry {
    std::optional<MessageConnection> connection;
    Time deadline{};  // To speak, to speak again, or to finish closing.
    Time heard{};
    std::string note_sent;
    std::string note_heard;
    bool spoke = false;
    bool closing = false;
  };

  MessageConnection::Handlers handlers_for(ConnectionId id);
  void close(ConnectionId id);
  void lose(ConnectionId id, ConnectionError error, const std::string& detail);
  void note_life(ConnectionId id, Entry& entry);
  void tick();

  Loop& loop_;
  const Network& network_;
  Election& election_;
  std::function<void()> after_;
  std::map<ConnectionId, Entry> connections_;
  ConnectionId last_accepted_ = 0;
  std::mt19937_64 random_{std::random_device()()};
  Timer timer_;
};

}  // namespace zeroband
