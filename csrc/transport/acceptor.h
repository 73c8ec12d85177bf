#pragma once

#include "transport/handshake.h"

namespace zeroband {

// Accepts connections and passes on those that complete the handshake. Anyone can reach it, so it
// holds a bounded number of them for a bounded time.
class Acceptor {
 public:
  static constexpr size_t kMaxPending = 128;
  static constexpr std::chrono::seconds kDeadline{5};

  // `admit` also hears, without a stream, of peers that run an incompatible release.
  // There is room for an island's `ranks` as well, since all of them dial rank 0 at once.
  Acceptor(Loop& loop, const Security& security, std::vector<Socket> listeners,
           Handshake::Done admit, size_t ranks = 0);

 private:
  struct Listener {
    Socket socket;
    std::optional<DescriptorWatch> watch;
    bool armed = false;
  };
  struct Pending {
    std::shared_ptr<Handshake> handshake;
    Time since;
  };

  void accept_all(Listener& listener);
  void tick();

  Loop& loop_;
  const Security& security_;
  Handshake::Done admit_;
  size_t room_;
  std::list<Listener> listeners_;
  std::list<Pending> pending_;
  Timer timer_;
};

}  // namespace zeroband
