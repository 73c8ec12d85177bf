// Text messages over one connection, queued while it is being opened.
#pragma once

#include <deque>

#include "transport/connection.h"
#include "transport/handshake.h"

namespace zeroband {

class MessageConnection {
 public:
  // A handler may destroy the connection. on_message may throw PeerError to end the connection.
  struct Handlers {
    std::function<void(std::string_view)> on_message;
    std::function<void(ConnectionError, const std::string& detail)> on_lost;
  };

  MessageConnection(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers);
  MessageConnection(Loop& loop, const Security& security, const std::string& address,
                    Greeting greeting, Handlers handlers);
  MessageConnection(const MessageConnection&) = delete;
  MessageConnection& operator=(const MessageConnection&) = delete;
  ~MessageConnection();

  void send(std::string_view text);
  // Sends what is queued, then ends. on_lost follows once the peer has read it all.
  void finish();
  // Pings if nothing has been sent for that long.
  void keep_alive(Time period) {
    if (connection_ && clock_now() - connection_->spoke() >= period) connection_->ping();
  }
  [[nodiscard]] Time heard() const { return connection_ ? connection_->heard() : Time(0); }
  [[nodiscard]] bool connected() const { return connection_ != nullptr; }

 private:
  void attach(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers);

  std::shared_ptr<Handshake> handshake_;
  std::shared_ptr<Connection> connection_;
  std::deque<Buffer> queue_;
  size_t queued_bytes_ = 0;
};

}  // namespace zeroband
