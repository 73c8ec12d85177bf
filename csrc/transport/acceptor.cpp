#include "transport/acceptor.h"

#include <algorithm>
#include <cerrno>

namespace zeroband {
namespace {

// A flood of connections must leave time for the heartbeats that share the thread.
constexpr int kAcceptsPerTurn = 16;

}  // namespace

Acceptor::Acceptor(Loop& loop, const Security& security, std::vector<Socket> listeners,
                   Handshake::Done admit, size_t ranks)
    : loop_(loop),
      security_(security),
      admit_(std::move(admit)),
      room_(kMaxPending + ranks),
      timer_(loop, Time(250), [this] { tick(); }) {
  for (Socket& socket : listeners) {
    Listener& listener = listeners_.emplace_back();
    listener.socket = std::move(socket);
    listener.watch.emplace(loop_, listener.socket.descriptor());
    accept_all(listener);
  }
}

void Acceptor::accept_all(Listener& listener) {
  listener.armed = false;
  for (int turn = 0; turn < kAcceptsPerTurn; ++turn) {
    Socket socket = listener.socket.accept();
    if (!socket && (errno == EMFILE || errno == ENFILE)) return;  // The next tick tries again.
    if (!socket) break;
    if (security_.loopback_only() && !socket.peer_is_loopback()) continue;
    if (pending_.size() >= room_) {
      const auto silent = std::ranges::find_if(
          pending_, [](const Pending& each) { return !each.handshake->peer_has_spoken(); });
      pending_.erase(silent != pending_.end() ? silent : pending_.begin());
    }
    const auto entry = pending_.insert(pending_.end(), {nullptr, clock_now()});
    entry->handshake =
        Handshake::accept(loop_, security_, std::move(socket), [this, entry](Opened opened) {
          pending_.erase(entry);
          if (opened.stream || opened.incompatible) admit_(std::move(opened));
        });
  }
  listener.armed = true;
  listener.watch->when_readable([this, &listener] { accept_all(listener); });
}

void Acceptor::tick() {
  pending_.remove_if([](const Pending& each) { return clock_now() - each.since > kDeadline; });
  for (Listener& listener : listeners_) {
    if (!listener.armed) accept_all(listener);
  }
}

}  // namespace zeroband
