#include "transport/handshake.h"

#include <algorithm>
#include <cerrno>

namespace zeroband {
namespace {

class Rejection : public PeerError {
 public:
  using PeerError::PeerError;
};

}  // namespace

std::shared_ptr<Handshake> Handshake::dial(Loop& loop, const Security& security,
                                           const std::string& address, Greeting greeting,
                                           Done done) {
  auto self = std::make_shared<Handshake>(loop, security, std::move(done), true);
  self->opened_.greeting = greeting;
  loop.resolve(address, [weak = std::weak_ptr(self)](const std::vector<SocketAddress>& found,
                                                     std::string error) {
    if (const auto alive = weak.lock()) {
      alive->opened_.detail = std::move(error);
      alive->connect(found);
    }
  });
  return self;
}

std::shared_ptr<Handshake> Handshake::accept(Loop& loop, const Security& security, Socket socket,
                                             Done done) {
  auto self = std::make_shared<Handshake>(loop, security, std::move(done), false);
  self->begin(std::move(socket));
  return self;
}

void Handshake::connect(const std::vector<SocketAddress>& addresses) {
  for (const SocketAddress& address : addresses) {
    if (security_.loopback_only() && !address.is_loopback()) {
      opened_.error = ConnectionError::rejected;
      opened_.detail = "without ZEROBAND_TOKEN only loopback is used";
      continue;
    }
    int error = 0;
    Socket socket = Socket::connecting(address, error);
    if (!socket) {
      note_failure(error);
      continue;
    }
    const auto candidate = candidates_.emplace(candidates_.end());
    candidate->socket = std::move(socket);
    candidate->watch.emplace(loop_, candidate->socket.descriptor());
    candidate->watch->when_writable([this, candidate] { on_connected(candidate); });
  }
  if (candidates_.empty()) conclude();
}

void Handshake::note_failure(int error) {
  if (opened_.error == ConnectionError::no_server) return;
  opened_.error = error == ECONNREFUSED ? ConnectionError::no_server : ConnectionError::unreachable;
  opened_.detail = error_text(error);
}

void Handshake::on_connected(std::list<Candidate>::iterator candidate) {
  if (const int error = candidate->socket.error(); error != 0) {
    note_failure(error);
    candidates_.erase(candidate);
    if (candidates_.empty()) conclude();
    return;
  }
  Socket socket = std::move(candidate->socket);
  candidates_.clear();
  begin(std::move(socket));
}

void Handshake::begin(Socket socket) {
  socket.tune();
  stream_ = std::make_shared<Stream>(std::move(socket));
  watch_.emplace(loop_, stream_->socket().descriptor());
  watch_->when_writable([this] { advance(); });
}

void Handshake::advance() {
  try {
    if (!step()) {
      // Only reads can block: the few bytes written here fit any new socket's buffer.
      watch_->when_readable([this] { advance(); });
      return;
    }
    opened_.stream = stream_;
  } catch (const PeerError& error) {
    const bool rejected = dynamic_cast<const Rejection*>(&error) != nullptr ||
                          dynamic_cast<const WrongToken*>(&error) != nullptr;
    opened_.error = rejected ? ConnectionError::rejected : ConnectionError::unreachable;
    opened_.detail = error.what();
  }
  conclude();
}

bool Handshake::step() {
  if (phase_ == Phase::write_preamble) {
    Preamble ours{.has_token = static_cast<uint8_t>(security_.has_token())};
    if (!move(bytes_of(ours), true)) return false;
    phase_ = Phase::read_preamble;
  }
  if (phase_ == Phase::read_preamble) {
    if (!move(bytes_of(theirs_), false)) return false;
    const std::string rejection = rejection_of(theirs_, security_.has_token());
    opened_.incompatible = theirs_.incompatible();
    if (!rejection.empty()) throw Rejection(rejection);
    if (security_.has_token()) stream_->start_tls(security_, dialled_);
    phase_ = Phase::tls;
  }
  if (phase_ == Phase::tls) {
    if (security_.has_token() && !stream_->continue_tls()) return false;
    phase_ = Phase::greeting;
  }
  if (!move(bytes_of(opened_.greeting), dialled_)) return false;
  if (!dialled_) check(opened_.greeting, theirs_);
  return true;
}

bool Handshake::move(std::span<std::byte> record, bool writing) {
  while (moved_ < record.size()) {
    const auto rest = record.subspan(moved_);
    const size_t bytes = writing ? stream_->write(rest) : stream_->read(rest);
    if (bytes == 0) return false;
    moved_ += bytes;
  }
  moved_ = 0;
  return true;
}

void Handshake::conclude() {
  const auto self = shared_from_this();  // The callback may drop the owner's reference.
  watch_.reset();
  stream_.reset();
  done_(std::move(opened_));
}

}  // namespace zeroband
