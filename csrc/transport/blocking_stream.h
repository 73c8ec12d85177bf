// A stream for a thread that has nothing else to do, and so needs no loop.
#pragma once

#include "transport/handshake.h"

namespace zeroband {

class BlockingStream {
 public:
  explicit BlockingStream(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}
  // Throws PeerError.
  static BlockingStream dial(const Network& network, const std::string& address, Greeting greeting,
                             Time timeout);

  // Both return how much they have moved by the timeout, and throw PeerError once it is over.
  size_t read(std::span<std::byte> into, Time timeout);
  size_t write(std::span<const std::byte> bytes, Time timeout);
  void close() { stream_.reset(); }

 private:
  template <class Bytes, class Move>
  size_t move(Bytes bytes, Time timeout, short ready, Move move_some);

  std::shared_ptr<Stream> stream_;
};

}  // namespace zeroband
