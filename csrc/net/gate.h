#pragma once

#include "net/handshake.h"

namespace zeroband {

// Accepts connections and passes on those that complete the handshake. Anyone can reach it, so it
// holds a bounded number of them for a bounded time.
class Gate {
 public:
  static constexpr size_t kMaxPending = 128;
  static constexpr std::chrono::seconds kDeadline{5};

  Gate(Loop& loop, const Security& security, std::vector<Socket> listeners, Handshake::Done admit);

 private:
  struct Listener {
    Socket socket;
    std::optional<Watch> watch;
    bool armed = false;
  };
  struct Pending {
    std::shared_ptr<Handshake> handshake;
    std::chrono::milliseconds since;
  };

  void accept_all(Listener& listener);
  void tick();

  Loop& loop_;
  const Security& security_;
  Handshake::Done admit_;
  std::list<Listener> listeners_;
  std::list<Pending> pending_;
  Ticker ticker_;
};

}  // namespace zeroband
