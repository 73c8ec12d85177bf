// The messages that a coordinator has yet to send, and the serial that orders them.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "protocol/control.h"

namespace zeroband {

using ConnectionId = uint64_t;

struct Send {
  ConnectionId connection = 0;
  std::optional<Message> message;  // None closes the connection.
};

class Outbox {
 public:
  uint64_t next_serial() { return ++serial_; }
  void send(ConnectionId connection, Message message) {
    sends_.push_back({connection, std::move(message)});
  }
  void close(ConnectionId connection) { sends_.push_back({connection, std::nullopt}); }
  std::vector<Send> take() { return std::exchange(sends_, {}); }

 private:
  uint64_t serial_ = 0;
  std::vector<Send> sends_;
};

}  // namespace zeroband
