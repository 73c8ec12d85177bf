#include "transport/message_connection.h"

namespace zeroband {
namespace {

// Where the lifeline is missing too, this delays the news of a death.
constexpr Time kLeastTimeToResume{1000};
// A new connection may be reset too. But a peer that has forgotten the old one resets them all.
constexpr int kRedials = 3;

}  // namespace

MessageConnection::MessageConnection(Loop& loop, const Opened& accepted, Handlers handlers)
    : loop_(loop), handlers_(std::move(handlers)), greeting_(accepted.greeting) {
  attach(accepted);
}

MessageConnection::MessageConnection(Loop& loop, const Network& network, std::string address,
                                     Greeting greeting, Handlers handlers)
    : loop_(loop),
      handlers_(std::move(handlers)),
      greeting_(greeting),
      network_(&network),
      address_(std::move(address)) {
  dial();
}

MessageConnection::~MessageConnection() {
  if (connection_) connection_->close();
}

void MessageConnection::dial() {
  handshake_ = Handshake::dial(loop_, *network_, address_, greeting_, [this](const Opened& opened) {
    if (opened.stream) return attach(opened);
    if (opened.error != ConnectionError::unreachable || redials_left_ == 0) {
      return lose(opened.error, opened.detail);
    }
    --redials_left_;
    dial();
  });
}

void MessageConnection::accept(const Opened& opened) {
  dialler_died_ = false;
  if (!Lifeline::is_meant_by(opened.greeting)) return attach(opened);
  lifeline_.emplace(loop_, opened, [this] {
    dialler_died_ = true;  // Unless this connection has been reset, its last messages come first.
    if (resume_deadline_) lose(ConnectionError::unreachable, "the connection was closed");
  });
}

void MessageConnection::hold_lifeline() {
  if (!lifeline_) lifeline_.emplace(loop_, *network_, address_, resumption_id());
}

void MessageConnection::attach(const Opened& opened) {
  const bool resumes = connection_ != nullptr;
  if (resumes) connection_->close();
  time_to_resume_ = kLeastTimeToResume + (3 * opened.took);
  for (; !unacknowledged_.empty(); unacknowledged_.pop_back()) {
    queue_.push_front(std::move(unacknowledged_.back()));
  }
  connection_ = Connection::open(
      loop_, opened.stream,
      {.on_header =
           [this](const FrameHeader& header) {
             if (header.type != FrameType::message) throw PeerError("a frame out of place");
             if (header.serial != 0 && header.serial <= taken_) return Reception();
             return Reception{Reception::Kind::read, Buffer::allocate(header.length)};
           },
       .on_frame =
           [this, deliver = handlers_.on_message](const Frame& frame) {
             taken_ = std::max(taken_, frame.header.serial);
             deliver(compression_.text_of(frame).text());
           },
       .next_frame = [this] { return next_frame(); },
       .on_closed = [this](const PeerError& error) { on_closed(error); },
       .on_any_header =
           [this](const FrameHeader& header) {
             resume_deadline_.reset();
             redials_left_ = kRedials;
             queued_bytes_ -= acknowledge(unacknowledged_, header.acknowledged);
           }});
  if (resumes) connection_->ping();
  if (finishing_) connection_->finish();
}

std::optional<Frame> MessageConnection::next_frame() {
  if (queue_.empty()) return std::nullopt;
  unacknowledged_.push_back(std::move(queue_.front()));
  queue_.pop_front();
  return unacknowledged_.back();
}

void MessageConnection::on_closed(const PeerError& error) {
  const bool was_reset = dynamic_cast<const ConnectionReset*>(&error) != nullptr;
  if (!was_reset || redials_left_ == 0 || dialler_died_ || resumption_id() == 0 || finishing_) {
    return lose(ConnectionError::unreachable, error.what());
  }
  resume_deadline_.emplace(loop_, time_to_resume_, [this, detail = std::string(error.what())] {
    lose(ConnectionError::unreachable, detail);
  });
  --redials_left_;
  greeting_.to_rank += 1;
  if (network_ != nullptr) dial();
}

void MessageConnection::lose(ConnectionError error, const std::string& detail) {
  resume_deadline_.reset();
  handshake_.reset();
  const auto on_lost = handlers_.on_lost;  // It may destroy this object.
  on_lost(error, detail);
}

void MessageConnection::send(const Buffer& text) {
  if (text.size() > kMaxFrameBytes) {
    throw std::length_error("the model's description is larger than a control message may be");
  }
  // A peer this far behind reads nothing. It falls silent for good, and is timed out.
  if (queued_bytes_ > size_t{2} * kMaxFrameBytes) {
    if (connection_) connection_->close();
    return;
  }
  // An island's ranks are near each other, and rank 0 has a connection to each.
  Frame& frame = queue_.emplace_back(greeting_.purpose == Purpose::control
                                         ? compression_.frame_of(text)
                                         : Frame{{FrameType::message}, text});
  frame.header.serial = ++sent_;
  queued_bytes_ += frame.payload.size();
  if (connection_) connection_->wake();
}

void MessageConnection::finish() {
  finishing_ = true;
  if (connection_) connection_->finish();
}

}  // namespace zeroband
