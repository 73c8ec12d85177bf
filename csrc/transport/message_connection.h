// Text messages over one connection, queued while it is being opened.
//
// A connection whose greeting has a resumption id survives a reset: the dialler dials again, and
// each end repeats what the other has not acknowledged. An orderly close ends it at once, and so
// does a reset if the lifeline beside it shows that the dialler has died.
#pragma once

#include "transport/compression.h"
#include "transport/connection.h"
#include "transport/handshake.h"
#include "transport/lifeline.h"
#include "transport/resend.h"

namespace zeroband {

class MessageConnection {
 public:
  // A handler may destroy the connection. on_message may throw PeerError to end the connection.
  struct Handlers {
    std::function<void(std::string_view)> on_message;
    std::function<void(ConnectionError, const std::string& detail)> on_lost;
  };

  MessageConnection(Loop& loop, const Opened& accepted, Handlers handlers);
  MessageConnection(Loop& loop, const Network& network, std::string address, Greeting greeting,
                    Handlers handlers);
  MessageConnection(const MessageConnection&) = delete;
  MessageConnection& operator=(const MessageConnection&) = delete;
  ~MessageConnection();

  // The dialler has opened another connection with this id: its lifeline, or one to go on over.
  void accept(const Opened& opened);
  // For a dialler that is to stay.
  void hold_lifeline();
  void send(std::string_view text) { send(Buffer::copy_of(text)); }
  // Connections that send one message can share its bytes.
  void send(const Buffer& text);
  // Sends what is queued, then ends. on_lost follows once the peer has read it all.
  void finish();
  // Pings if nothing has been sent for that long.
  void keep_alive(Time period) {
    if (connection_ && clock_now() - connection_->spoke() >= period) connection_->ping();
  }
  // When any bytes last came.
  [[nodiscard]] Time heard() const { return connection_ ? connection_->heard() : Time(0); }
  [[nodiscard]] bool in_mid_message() const { return connection_ && connection_->in_mid_frame(); }
  [[nodiscard]] bool connected() const { return connection_ != nullptr; }
  [[nodiscard]] Id resumption_id() const { return greeting_.resumption_id(); }

 private:
  void dial();
  void attach(const Opened& opened);
  std::optional<Frame> next_frame();
  void on_closed(const PeerError& error);
  void lose(ConnectionError error, const std::string& detail);

  Loop& loop_;
  Handlers handlers_;
  Greeting greeting_;
  const Network* network_ = nullptr;  // Null at the accepting end.
  std::string address_;
  std::shared_ptr<Handshake> handshake_;
  std::shared_ptr<Connection> connection_;
  Time time_to_resume_{};
  std::optional<Timer> resume_deadline_;
  std::optional<Lifeline> lifeline_;
  int redials_left_ = 0;  // Each frame that comes gives them back.
  bool dialler_died_ = false;
  bool finishing_ = false;

  MessageCompression compression_;
  std::deque<Frame> queue_;
  size_t queued_bytes_ = 0;
  Unacknowledged unacknowledged_;
  uint64_t sent_ = 0;
  uint64_t taken_ = 0;
};

}  // namespace zeroband
