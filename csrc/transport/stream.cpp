#include "transport/stream.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

namespace zeroband {
namespace {

using Key = std::array<unsigned char, 32>;

constexpr std::string_view kIdentity = "zeroband";
// An eavesdropper can test guesses against a handshake, so each guess is made to cost something.
constexpr int kKeyIterations = 50'000;
constexpr size_t kReadAheadBytes = size_t{128} * 1024;

unsigned int copy_key(SSL* tls, unsigned char* out, unsigned int room) {
  const auto& key = *static_cast<const Key*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls)));
  if (room < key.size()) return 0;
  std::ranges::copy(key, out);
  return key.size();
}

unsigned int client_key(SSL* tls, const char* /*hint*/, char* identity, unsigned int identity_room,
                        unsigned char* out, unsigned int room) {
  if (identity_room <= kIdentity.size()) return 0;
  *std::ranges::copy(kIdentity, identity).out = '\0';
  return copy_key(tls, out, room);
}

unsigned int server_key(SSL* tls, const char* /*identity*/, unsigned char* out, unsigned int room) {
  return copy_key(tls, out, room);
}

void throw_if_reset() {
  if (errno == ECONNRESET || errno == ECONNABORTED) throw ConnectionReset(error_text(errno));
}

// SSL_get_error() reads the thread's queue, where another user of OpenSSL may have left an entry.
void clear_errors() {
  errno = 0;
  if (ERR_peek_error() != 0) ERR_clear_error();
}

size_t plain_progress(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result == 0) throw PeerError("the connection was closed");
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw_if_reset();
  throw PeerError(error_text(errno));
}

}  // namespace

Security::Security(const std::string& token, bool insecure, uint64_t records_per_key)
    : insecure_(insecure), records_per_key_(records_per_key) {
  if (token.empty()) return;
#ifdef ZEROBAND_BUNDLED_OPENSSL
  // A wheel's copy would look for its settings in a folder of the machine that built it.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
#endif
  context_.reset(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = context_.get();
  if (context == nullptr ||
      PKCS5_PBKDF2_HMAC(token.data(), static_cast<int>(token.size()),
                        reinterpret_cast<const unsigned char*>(kIdentity.data()), kIdentity.size(),
                        kKeyIterations, EVP_sha256(), static_cast<int>(key_.size()),
                        key_.data()) != 1 ||
      SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1) {
    throw std::runtime_error("this OpenSSL cannot do TLS 1.3 with a pre-shared key");
  }
  SSL_CTX_set_app_data(context, &key_);
  SSL_CTX_set_psk_client_callback(context, client_key);
  SSL_CTX_set_psk_server_callback(context, server_key);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
}

void Stream::start_tls(const Security& security, bool dialled) {
  tls_.reset(SSL_new(security.context_.get()), SSL_free);
  if (!tls_ || SSL_set_fd(tls_.get(), socket_.descriptor()) != 1) throw std::bad_alloc();
  records_per_key_ = security.records_per_key_;
  if (dialled) {
    // No authority is trusted, so a server that offers a certificate in place of the key fails.
    SSL_set_verify(tls_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(tls_.get());
  } else {
    SSL_set_accept_state(tls_.get());
  }
}

bool Stream::continue_tls() {
  ERR_clear_error();
  const int result = SSL_do_handshake(tls_.get());
  const bool alerted = ERR_GET_REASON(ERR_peek_error()) > SSL_AD_REASON_OFFSET &&
                       ERR_GET_LIB(ERR_peek_error()) == ERR_LIB_SSL &&
                       ERR_GET_REASON(ERR_peek_error()) < SSL_AD_REASON_OFFSET + 256;
  if (alerted || (result == 1 && SSL_session_reused(tls_.get()) != 1)) {
    ERR_clear_error();  // The queue is the thread's, and would fail another connection's read.
    throw WrongToken("it has another token (ZEROBAND_TOKEN)");
  }
  return tls_progress(result, 1) == 1;
}

size_t Stream::tls_progress(int result, size_t bytes) {
  if (result == 1) return bytes;
  const int cause = errno;
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  errno = error == SSL_ERROR_SYSCALL ? cause : 0;
  throw_if_reset();
  throw PeerError(reason != nullptr ? reason : "the connection was closed");
}

size_t Stream::read(std::span<std::byte> into) {
  if (!tls_) return plain_progress(recv(socket_.descriptor(), into.data(), into.size(), 0));
  size_t bytes = 0;
  clear_errors();
  const int result = SSL_read_ex(tls_.get(), into.data(), into.size(), &bytes);
  return tls_progress(result, bytes);
}

// OpenSSL reads nothing while an update is half sent, so two ends with full sockets would wait for
// each other. An update therefore begins only when the socket has room for it.
bool Stream::update_key() {
  pollfd room{.fd = socket_.descriptor(), .events = POLLOUT};
  if (poll(&room, 1, 0) != 1) return false;
  clear_errors();
  if (SSL_key_update(tls_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) {
    throw PeerError("the TLS key cannot be updated");
  }
  records_ = 0;
  return tls_progress(SSL_do_handshake(tls_.get()), 1) == 1;
}

size_t Stream::write(std::span<const std::byte> first, std::span<const std::byte> second) {
  if (tls_) {
    if (records_ == records_per_key_ && !update_key()) return 0;
    const auto part = first.empty() ? second : first;
    size_t bytes = 0;
    clear_errors();
    const int result = SSL_write_ex(tls_.get(), part.data(), part.size(), &bytes);
    // Each write that succeeds is one record, and leaves none pending, as an update requires.
    if (result == 1) ++records_;
    return tls_progress(result, bytes);
  }
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(first.data()), first.size()},
                              {const_cast<std::byte*>(second.data()), second.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return plain_progress(sendmsg(socket_.descriptor(), &message, MSG_NOSIGNAL));
}

void Stream::end_writing() { shutdown(socket_.descriptor(), SHUT_WR); }

}  // namespace zeroband
