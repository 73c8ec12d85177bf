// Frames over one stream. Payloads go straight between the socket and the owner's buffers.
#pragma once

#include <optional>

#include "transport/stream.h"
#include "transport/transport.h"

namespace zeroband {

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // A handler may drop the connection, or throw PeerError to end it.
  struct Handlers {
    std::function<Reception(const FrameHeader&)> on_header;
    std::function<void(Frame)> on_frame;
    std::function<std::optional<Frame>()> next_frame;
    std::function<void(const PeerError&)> on_closed;
    // Once for each header, pings included, and before on_header. It must not drop the connection.
    std::function<void(const FrameHeader&)> on_any_header;
  };

  static std::shared_ptr<Connection> open(Loop& loop, std::shared_ptr<Stream> stream,
                                          Handlers handlers);
  Connection(Loop& loop, std::shared_ptr<Stream> stream, Handlers handlers);

  // next_frame may have something new.
  void wake();
  void resume();
  void ping();
  // For the pings from now on.
  void set_ping(const PingFields& fields) { ping_ = fields; }
  // Of payloads, whole or not, since the last call.
  uint64_t take_bytes_received() { return std::exchange(bytes_received_, 0); }
  // Ends this side once next_frame has nothing more; on_closed follows when the peer ends too.
  void finish();
  // No handler runs after this.
  void close();

  [[nodiscard]] bool paused() const { return paused_; }
  [[nodiscard]] bool greeted() const { return greeted_; }
  [[nodiscard]] bool in_mid_frame() const { return reception_.has_value(); }
  [[nodiscard]] size_t payload_read() const { return payload_read_; }
  [[nodiscard]] bool owes_acknowledgement() const { return frames_to_acknowledge_ > 0; }
  [[nodiscard]] Time heard() const { return heard_; }
  [[nodiscard]] Time spoke() const { return spoke_; }
  [[nodiscard]] const Socket& socket() const { return stream_->socket(); }

 private:
  using Step = void (Connection::*)();
  void run(Step step);
  void soon(Step step);
  void read_frame();
  void write_frame();
  bool fill(std::span<std::byte> into, size_t& filled);
  bool read_payload();

  Loop& loop_;
  std::shared_ptr<Stream> stream_;
  std::optional<DescriptorWatch> watch_;
  Handlers handlers_;
  Time heard_;
  Time spoke_;
  bool greeted_ = false;

  FrameHeader header_;
  size_t header_read_ = 0;
  std::optional<Reception> reception_;
  size_t payload_read_ = 0;
  bool paused_ = false;
  bool header_seen_ = false;
  uint64_t bytes_received_ = 0;
  uint64_t last_taken_ = 0;  // A serial.
  size_t frames_to_acknowledge_ = 0;
  PingFields ping_;

  std::optional<Frame> outgoing_;
  size_t written_ = 0;
  bool writing_ = false;
  bool ping_due_ = false;
  bool finishing_ = false;
};

}  // namespace zeroband
