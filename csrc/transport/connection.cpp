#include "transport/connection.h"

#include <algorithm>

namespace zeroband {
namespace {

// The sender keeps a frame's memory until then.
constexpr size_t kFramesPerAcknowledgement = 8;

}  // namespace

std::shared_ptr<Connection> Connection::open(Loop& loop, std::shared_ptr<Stream> stream,
                                             Handlers handlers) {
  auto self = std::make_shared<Connection>(loop, std::move(stream), std::move(handlers));
  self->soon(&Connection::read_frame);
  self->wake();
  return self;
}

Connection::Connection(Loop& loop, std::shared_ptr<Stream> stream, Handlers handlers)
    : loop_(loop),
      stream_(std::move(stream)),
      watch_(std::in_place, loop, stream_->socket().descriptor()),
      handlers_(std::move(handlers)),
      heard_(clock_now()),
      spoke_(heard_) {}

void Connection::wake() {
  if (!std::exchange(writing_, true)) soon(&Connection::write_frame);
}

void Connection::resume() {
  if (!std::exchange(paused_, false)) return;
  heard_ = clock_now();
  soon(&Connection::read_frame);
}

void Connection::ping() {
  ping_due_ = true;
  wake();
}

void Connection::finish() {
  finishing_ = true;
  wake();
}

void Connection::close() { watch_.reset(); }

// One frame a turn, so that reading, writing and the other connections all get their share.
void Connection::soon(Step step) {
  loop_.post([weak = weak_from_this(), step] {
    if (const auto self = weak.lock()) self->run(step);
  });
}

void Connection::run(Step step) {
  const auto self = shared_from_this();
  try {
    if (watch_) (this->*step)();
  } catch (const PeerError& error) {
    if (!watch_) return;
    close();
    handlers_.on_closed(error);
  }
}

bool Connection::fill(std::span<std::byte> into, size_t& filled) {
  const size_t before = filled;
  for (size_t bytes = 1; bytes > 0 && filled < into.size(); filled += bytes) {
    bytes = stream_->read(into.subspan(filled));
  }
  if (filled > before) heard_ = clock_now();
  if (filled == into.size()) return true;
  watch_->when_readable([this] { run(&Connection::read_frame); });
  return false;
}

bool Connection::read_payload() {
  if (reception_->kind == Reception::Kind::read) {
    return fill({reception_->into.data(), header_.length}, payload_read_);
  }
  std::array<std::byte, size_t{32} * 1024> sink;
  while (payload_read_ < header_.length) {
    size_t filled = 0;
    const size_t wanted = std::min(sink.size(), header_.length - payload_read_);
    const bool whole = fill(std::span(sink).first(wanted), filled);
    payload_read_ += filled;
    if (!whole) return false;
  }
  return true;
}

void Connection::read_frame() {
  if (!fill(bytes_of(header_), header_read_)) return;
  if (!reception_) {
    check(header_);
    if (!std::exchange(header_seen_, true)) handlers_.on_any_header(header_);
    if (!std::exchange(greeted_, true)) wake();  // The owner may have held frames back till now.
    Reception reception = header_.has_reader() ? handlers_.on_header(header_) : Reception();
    paused_ = reception.kind == Reception::Kind::pause;
    if (paused_ || !watch_) return;
    if (reception.kind == Reception::Kind::read && reception.into.size() != header_.length) {
      throw PeerError("a frame of the wrong length");
    }
    reception_ = std::move(reception);
  }
  const size_t before = payload_read_;
  const bool whole = read_payload();
  bytes_received_ += payload_read_ - before;
  if (!whole) return;
  Reception reception = *std::exchange(reception_, std::nullopt);
  header_read_ = payload_read_ = 0;
  header_seen_ = false;
  if (header_.serial != 0) {
    last_taken_ = header_.serial;
    if (++frames_to_acknowledge_ == kFramesPerAcknowledgement) ping();
  }
  soon(&Connection::read_frame);
  if (reception.kind == Reception::Kind::read)
    handlers_.on_frame({header_, std::move(reception.into)});
}

void Connection::write_frame() {
  if (!outgoing_) {
    outgoing_ = handlers_.next_frame();
    if (!watch_) return;
    if (std::exchange(ping_due_, false) && !outgoing_ && !finishing_) {
      outgoing_ = {FrameHeader::of(FrameType::ping, ping_), {}};
    }
    if (!outgoing_) {
      writing_ = false;
      if (finishing_) stream_->end_writing();
      return;
    }
    outgoing_->header.length = static_cast<uint32_t>(outgoing_->payload.size());
    outgoing_->header.acknowledged = last_taken_;
    frames_to_acknowledge_ = 0;
    written_ = 0;
  }
  const auto header = bytes_of(outgoing_->header);
  const std::span payload(outgoing_->payload.data(), outgoing_->payload.size());
  spoke_ = clock_now();
  while (written_ < header.size() + payload.size()) {
    const size_t in_header = std::min(written_, header.size());
    const size_t bytes =
        stream_->write(header.subspan(in_header), payload.subspan(written_ - in_header));
    if (bytes == 0) {
      watch_->when_writable([this] { run(&Connection::write_frame); });
      return;
    }
    written_ += bytes;
  }
  outgoing_.reset();
  soon(&Connection::write_frame);
}

}  // namespace zeroband
