#include "transport/message_connection.h"

namespace zeroband {

MessageConnection::MessageConnection(Loop& loop, std::shared_ptr<Stream> stream,
                                     const Handlers& handlers) {
  attach(loop, std::move(stream), handlers);
}

MessageConnection::MessageConnection(Loop& loop, const Security& security,
                                     const std::string& address, Greeting greeting,
                                     Handlers handlers)
    : handshake_(Handshake::dial(loop, security, address, greeting,
                                 [this, &loop, handlers = std::move(handlers)](Opened opened) {
                                   if (opened.stream) {
                                     attach(loop, std::move(opened.stream), handlers);
                                   } else {
                                     handlers.on_lost(opened.error, opened.detail);
                                   }
                                 })) {}

MessageConnection::~MessageConnection() {
  if (connection_) connection_->close();
}

void MessageConnection::attach(Loop& loop, std::shared_ptr<Stream> stream,
                               const Handlers& handlers) {
  connection_ = Connection::open(
      loop, std::move(stream),
      {.on_header =
           [](const FrameHeader& header) {
             if (header.type != FrameType::message) throw PeerError("a frame out of place");
             return Reception{Reception::Kind::read, Buffer::allocate(header.length)};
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
       .on_closed =
           [lost = handlers.on_lost](const std::string& reason) {
             lost(ConnectionError::unreachable, reason);
           }});
}

void MessageConnection::send(std::string_view text) {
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

void MessageConnection::finish() {
  if (connection_) connection_->finish();
}

}  // namespace zeroband
