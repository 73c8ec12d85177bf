#include "net/mailbox.h"

namespace zeroband {

Mailbox::Mailbox(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers) {
  attach(loop, std::move(stream), handlers);
}

Mailbox::Mailbox(Loop& loop, const Security& security, const std::string& address,
                 Greeting greeting, Handlers handlers)
    : handshake_(Handshake::dial(loop, security, address, greeting,
                                 [this, &loop, handlers = std::move(handlers)](Opened opened) {
                                   if (opened.stream) {
                                     attach(loop, std::move(opened.stream), handlers);
                                   } else {
                                     handlers.on_lost(opened.setback, opened.detail);
                                   }
                                 })) {}

Mailbox::~Mailbox() {
  if (connection_) connection_->close();
}

void Mailbox::attach(Loop& loop, std::shared_ptr<Stream> stream, const Handlers& handlers) {
  connection_ = Connection::open(
      loop, std::move(stream),
      {.on_header =
           [](const FrameHeader& header) {
             if (header.type != FrameType::message) throw PeerError("a frame out of place");
             return Intake{Intake::Kind::read, Buffer::allocate(header.length)};
           },
       .on_frame = [deliver =
                        handlers.on_message](const Frame& frame) { deliver(frame.payload.text()); },
       .next_frame = [this]() -> std::optional<Frame> {
         if (queue_.empty()) return std::nullopt;
         Frame frame{{.type = FrameType::message}, std::move(queue_.front())};
         queue_.pop_front();
         queued_bytes_ -= frame.payload.size();
         return frame;
       },
       .on_closed = [lost = handlers.on_lost](
                        const std::string& reason) { lost(Setback::unreachable, reason); }});
}

void Mailbox::send(std::string_view text) {
  if (text.size() > kMaxFrameBytes) {
    throw std::length_error("the model's description is larger than a control message may be");
  }
  // A peer this far behind reads nothing. It falls silent for good, and is timed out.
  if (queued_bytes_ > size_t{2} * kMaxFrameBytes) {
    if (connection_) connection_->close();
    return;
  }
  queue_.push_back(Buffer::copy_of(text));
  queued_bytes_ += text.size();
  if (connection_) connection_->wake();
}

void Mailbox::finish() {
  if (connection_) connection_->finish();
}

}  // namespace zeroband
