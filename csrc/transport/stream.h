// A byte stream over a socket: plain, or TLS 1.3 with a key derived from the run's token.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "transport/socket.h"

struct ssl_ctx_st;
struct ssl_st;

namespace zeroband {

class Security {
 public:
  // With no token there is no TLS, and only loopback is allowed unless `insecure`.
  Security(const std::string& token, bool insecure);
  Security(const Security&) = delete;
  Security& operator=(const Security&) = delete;

  [[nodiscard]] bool has_token() const { return context_ != nullptr; }
  [[nodiscard]] bool loopback_only() const { return !has_token() && !insecure_; }

 private:
  friend class Stream;
  std::array<unsigned char, 32> key_{};
  std::shared_ptr<ssl_ctx_st> context_;
  bool insecure_;
};

// The TLS handshake failed because the keys differ.
class WrongToken : public PeerError {
 public:
  using PeerError::PeerError;
};

// Reads and writes return 0 where they would block, and throw PeerError when the stream is over.
class Stream {
 public:
  explicit Stream(Socket socket) : socket_(std::move(socket)) {}

  void start_tls(const Security& security, bool dialled);
  // True once the handshake is complete.
  bool continue_tls();

  size_t read(std::span<std::byte> into);
  size_t write(std::span<const std::byte> first, std::span<const std::byte> second = {});
  void end_writing();

  [[nodiscard]] const Socket& socket() const { return socket_; }

 private:
  size_t tls_progress(int result, size_t bytes);

  Socket socket_;
  std::shared_ptr<ssl_st> tls_;
};

}  // namespace zeroband
