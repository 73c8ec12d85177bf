// Non-blocking TCP sockets that a forked child does not inherit. A DataLoader worker that kept
// one open would hide its parent's death from the rest of the run.
#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

#include "transport/loop.h"

namespace zeroband {

std::string error_text(int number);

struct TcpMetrics {
  std::chrono::microseconds round_trip{};  // The least seen.
  uint64_t bytes_delivered = 0;            // In order or not.
  uint64_t window = 0;                     // The most that may be in flight now.
};

class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  // Takes over a descriptor that is bound and listening.
  static Socket listening(int descriptor);
  // Starts to connect; once the socket is writable, error() has the result.
  static Socket connecting(const SocketAddress& address, int& error);
  // Empty if no connection is waiting.
  [[nodiscard]] Socket accept() const;

  explicit operator bool() const { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] int error() const;
  [[nodiscard]] bool peer_is_loopback() const;
  [[nodiscard]] TcpMetrics metrics() const;
  // It is open, and nothing waits to be read.
  [[nodiscard]] bool is_quiet() const;
  [[nodiscard]] bool has_input() const;
  // Sends a zero. False if it could not.
  [[nodiscard]] bool send_byte() const;
  void tune() const;
  // Closes it so that the peer sees a reset.
  void reset();

 private:
  template <class Open>
  static Socket registered(Open open);

  int descriptor_ = -1;
};

}  // namespace zeroband
