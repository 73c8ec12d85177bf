#include "transport/socket.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <string_view>
#include <system_error>

namespace zeroband {
namespace {

// Little unsent data in the kernel lets a chunk choose its connection as late as possible.
constexpr int kUnsentBytes = 128 * 1024;

struct Registry {
  std::mutex mutex;
  std::set<int> descriptors;
};

Registry& registry() {
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     // The numbers stay taken, so the child cannot close a stranger by mistake.
                     const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
                     for (const int each : registry().descriptors) dup3(null, each, O_CLOEXEC);
                     close(null);
                     registry().mutex.unlock();
                   });
    return new Registry;  // Never freed: threads may still use it while the process exits.
  }();
  return *instance;
}

}  // namespace

std::string error_text(int number) { return std::generic_category().message(number); }

template <class Open>
Socket Socket::registered(Open open) {
  Socket socket;
  const std::scoped_lock lock(registry().mutex);
  socket.descriptor_ = open();
  if (socket) registry().descriptors.insert(socket.descriptor_);
  return socket;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  const std::scoped_lock lock(registry().mutex);
  registry().descriptors.erase(descriptor_);
  close(descriptor_);
}

Socket Socket::listening(int descriptor) {
  fcntl(descriptor, F_SETFL, O_NONBLOCK);
  return registered([&] { return descriptor; });
}

Socket Socket::connecting(const SocketAddress& address, int& error) {
  Socket socket = registered([&] {
    return ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  if (socket &&
      (connect(socket.descriptor_, address.raw(), address.length) == 0 || errno == EINPROGRESS)) {
    return socket;
  }
  error = errno;
  return {};
}

Socket Socket::accept() const {
  return registered(
      [&] { return accept4(descriptor_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

int Socket::error() const {
  int error = 0;
  socklen_t length = sizeof(error);
  return getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &error, &length) == 0 ? error : errno;
}

bool Socket::peer_is_loopback() const {
  SocketAddress peer{.length = sizeof(sockaddr_storage)};
  return getpeername(descriptor_, reinterpret_cast<sockaddr*>(&peer.storage), &peer.length) == 0 &&
         peer.is_loopback();
}

TcpMetrics Socket::metrics() const {
  tcp_info info{};
  socklen_t length = sizeof(info);
  getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &length);
  uint32_t buffer = 0;
  length = sizeof(buffer);
  getsockopt(descriptor_, SOL_SOCKET, SO_SNDBUF, &buffer, &length);
  const uint64_t segment = info.tcpi_snd_mss;
  return {std::chrono::microseconds(info.tcpi_min_rtt),
          info.tcpi_bytes_acked + (info.tcpi_sacked * segment),
          std::min<uint64_t>({info.tcpi_snd_cwnd * segment, info.tcpi_snd_wnd, buffer})};
}

bool Socket::is_quiet() const {
  char next = 0;
  return recv(descriptor_, &next, 1, MSG_PEEK) < 0 && errno == EAGAIN;
}

bool Socket::has_input() const {
  char next = 0;
  return recv(descriptor_, &next, 1, MSG_PEEK) == 1;
}

bool Socket::send_byte() const { return send(descriptor_, "", 1, MSG_NOSIGNAL) == 1; }

void Socket::reset() {
  const linger none{.l_onoff = 1, .l_linger = 0};
  setsockopt(descriptor_, SOL_SOCKET, SO_LINGER, &none, sizeof(none));
  const Socket closed = std::move(*this);
}

void Socket::tune() const {
  const int on = 1;
  setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  const bool local = peer_is_loopback();
  // BBR holds its rate through loss and idle time, but its pacing only slows loopback down.
  // Where the kernel refuses, the system's default stays; `zeroband doctor` reports that.
  const std::string_view algorithm = local ? "reno" : "bbr";
  setsockopt(descriptor_, IPPROTO_TCP, TCP_CONGESTION, algorithm.data(),
             static_cast<socklen_t>(algorithm.size()));
  if (!local) {
    setsockopt(descriptor_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kUnsentBytes, sizeof(kUnsentBytes));
  }
}

}  // namespace zeroband
