#include "transport/splice.h"

#include <cerrno>

namespace zeroband {
namespace {

// Every live connection carries pings.
constexpr std::chrono::minutes kLongestIdle{10};
constexpr std::chrono::seconds kLongestHalfClosed{10};

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Splice::Splice(Loop& loop, Socket first, Socket second, std::span<std::byte> scratch)
    : ends_{{{std::move(first)}, {std::move(second)}}}, scratch_(scratch) {
  for (End& end : ends_) end.watch.emplace(loop, end.socket.descriptor());
  ends_[0].watch->when_readable([this] { pump(ends_[0], ends_[1]); });
  ends_[1].watch->when_readable([this] { pump(ends_[1], ends_[0]); });
}

bool Splice::over() const {
  const int exhausted = (ends_[0].exhausted ? 1 : 0) + (ends_[1].exhausted ? 1 : 0);
  const Time idle = clock_now() - moved_at_;
  return exhausted == 2 || idle > kLongestIdle || (exhausted == 1 && idle > kLongestHalfClosed);
}

void Splice::pump(End& from, End& to) {
  const auto again = [this, &from, &to] { pump(from, to); };
  const int source = from.socket.descriptor();
  const ssize_t seen = recv(source, scratch_.data(), scratch_.size(), MSG_PEEK);
  if (seen < 0 && would_block()) return from.watch->when_readable(again);
  if (seen < 0 && errno == ECONNRESET) return reset_both();
  if (seen <= 0) {
    shutdown(to.socket.descriptor(), SHUT_WR);
    from.exhausted = true;
    return;
  }
  const ssize_t sent = send(to.socket.descriptor(), scratch_.data(), seen, MSG_NOSIGNAL);
  if (sent < 0 && would_block()) return to.watch->when_writable(again);
  if (sent < 0 && errno == ECONNRESET) return reset_both();
  if (sent < 0) {
    from.exhausted = true;
    return;
  }
  recv(source, scratch_.data(), sent, MSG_TRUNC);  // On TCP this discards, without a copy.
  moved_at_ = clock_now();
  sent == seen ? from.watch->when_readable(again) : to.watch->when_writable(again);
}

// A reset is passed on as one, because the ends then resume where they would give up at a close.
void Splice::reset_both() {
  for (End& end : ends_) {
    end.watch.reset();
    end.socket.reset();
    end.exhausted = true;
  }
}

}  // namespace zeroband
