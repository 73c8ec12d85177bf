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
  // RFC 8446 allows AES-GCM 2^24.5 records under one key, and OpenSSL does not count them.
  static constexpr uint64_t kRecordsPerKey = uint64_t{1} << 22;

  // With no token there is no TLS, and only loopback is allowed unless `insecure`.
  Security(const std::string& token, bool insecure, uint64_t records_per_key = kRecordsPerKey);
  Security(const Security&) = delete;
  Security& operator=(const Security&) = delete;

  [[nodiscard]] bool has_token() const { return context_ != nullptr; }
  [[nodiscard]] bool loopback_only() const { return !has_token() && !insecure_; }

 private:
  friend class Stream;
  std::array<unsigned char, 32> key_{};
  std::shared_ptr<ssl_ctx_st> context_;
  bool insecure_;
  uint64_t records_per_key_;
};

// The TLS handshake failed because the keys differ.
class WrongToken : public PeerError {
 public:
  using PeerError::PeerError;
};

// The connection was reset, as by a firewall. The peer may well be alive.
class ConnectionReset : public PeerError {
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
  // Both ends go on in plain bytes. Neither may have sent any before it knows that the other has
  // read all of its records, because TLS reads ahead.
  void drop_tls() { tls_.reset(); }
  Socket release() { return std::move(socket_); }

  size_t read(std::span<std::byte> into);
  size_t write(std::span<const std::byte> first, std::span<const std::byte> second = {});
  void end_writing();

  [[nodiscard]] const Socket& socket() const { return socket_; }

 private:
  size_t tls_progress(int result, size_t bytes);
  bool update_key();

  Socket socket_;
  std::shared_ptr<ssl_st> tls_;
  uint64_t records_per_key_ = 0;
  uint64_t records_ = 0;  // Written under the present key.
};

}  // namespace zeroband
