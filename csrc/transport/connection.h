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
    std::function<void(const std::string& reason)> on_closed;
  };

  static std::shared_ptr<Connection> open(Loop& loop, std::shared_ptr<Stream> stream,
                                          Handlers handlers);
  Connection(Loop& loop, std::shared_ptr<Stream> stream, Handlers handlers);

  // next_frame may have something new.
  void wake();
  void resume();
  void ping();
  // Ends this side once next_frame has nothing more; on_closed follows when the peer ends too.
  void finish();
  // No handler runs after this.
  void close();

  [[nodiscard]] bool paused() const { return paused_; }
  [[nodiscard]] bool greeted() const { return greeted_; }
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

  std::optional<Frame> outgoing_;
  size_t written_ = 0;
  bool writing_ = false;
  bool ping_due_ = false;
  bool finishing_ = false;
};

}  // namespace zeroband
