// Text messages over one connection, queued while it is being opened.
#pragma once

#include <deque>

#include "net/connection.h"
#include "net/handshake.h"

namespace zeroband {

class Mailbox {
 public:
  // A handler may destroy the mailbox. on_message may throw PeerError to end the connection.
  struct Handlers {
    std::function<void(std::string_view)> on_message;
    std::function<void(Setback, const std::string& detail)> on_lost;
  };

  Mailbox(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers);
  Mailbox(Loop& loop, const Security& security, const std::string& address, Greeting greeting,
          Handlers handlers);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void send(std::string_view text);
  // Sends what is queued, then ends. on_lost follows once the peer has read it all.
  void finish();
  // Pings if nothing has been sent for that long.
  void keep_alive(std::chrono::milliseconds period) {
    if (connection_ && clock_now() - connection_->spoke() >= period) connection_->ping();
  }
  [[nodiscard]] std::chrono::milliseconds heard() const {
    return connection_ ? connection_->heard() : std::chrono::milliseconds(0);
  }
  [[nodiscard]] bool connected() const { return connection_ != nullptr; }

 private:
  void attach(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers);

  std::shared_ptr<Handshake> handshake_;
  std::shared_ptr<Connection> connection_;
  std::deque<Buffer> queue_;
  size_t queued_bytes_ = 0;
};

}  // namespace zeroband
