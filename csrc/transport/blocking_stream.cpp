#include "transport/blocking_stream.h"

#include <poll.h>

#include <future>

namespace zeroband {

BlockingStream BlockingStream::dial(const Network& network, const std::string& address,
                                    Greeting greeting, Time timeout) {
  std::promise<Opened> promise;
  std::future<Opened> result = promise.get_future();
  Loop loop("zb-dial", [](const std::string&) {});
  std::shared_ptr<Handshake> handshake;
  loop.call([&] {
    handshake = Handshake::dial(loop, network, address, greeting,
                                [&](Opened opened) { promise.set_value(std::move(opened)); });
  });
  const bool answered = result.wait_for(timeout) == std::future_status::ready;
  loop.call([&] { handshake.reset(); });
  loop.stop();
  if (!answered) throw PeerError("no answer");
  Opened opened = result.get();
  if (!opened.stream) throw PeerError(opened.detail);
  return BlockingStream(std::move(opened.stream));
}

template <class Bytes, class Move>
size_t BlockingStream::move(Bytes bytes, Time timeout, short ready, Move move_some) {
  if (!stream_) throw PeerError("the connection was closed");
  const Time deadline = clock_now() + timeout;
  size_t moved = 0;
  while (moved < bytes.size()) {
    const size_t count = move_some(bytes.subspan(moved));
    moved += count;
    const Time left = deadline - clock_now();
    if (left <= Time(0)) break;
    pollfd watched{.fd = stream_->socket().descriptor(), .events = ready};
    if (count == 0) poll(&watched, 1, static_cast<int>(left.count()));
  }
  return moved;
}

size_t BlockingStream::read(std::span<std::byte> into, Time timeout) {
  return move(into, timeout, POLLIN, [this](auto rest) { return stream_->read(rest); });
}

size_t BlockingStream::write(std::span<const std::byte> bytes, Time timeout) {
  return move(bytes, timeout, POLLOUT, [this](auto rest) { return stream_->write(rest); });
}

}  // namespace zeroband
