#include "transport/handshake.h"

namespace zeroband {
namespace {

class Rejection : public PeerError {
 public:
  using PeerError::PeerError;
};

}  // namespace

std::shared_ptr<Handshake> Handshake::dial(Loop& loop, const Network& network,
                                           const std::string& address, Greeting greeting,
                                           Done done) {
  auto self = std::make_shared<Handshake>(loop, network.security, std::move(done));
  self->opened_.greeting = greeting;
  self->connect(network, address);
  return self;
}

std::shared_ptr<Handshake> Handshake::accept(Loop& loop, const Security& security, Socket socket,
                                             Done done) {
  auto self = std::make_shared<Handshake>(loop, security, std::move(done));
  self->role_ = Role::acceptor;
  self->begin(std::move(socket));
  return self;
}

std::shared_ptr<Handshake> Handshake::park(Loop& loop, const Network& network,
                                           const std::string& relay, Id island, uint32_t rank,
                                           Done done) {
  auto self =
      dial(loop, network, via(relay), {.to_rank = rank, .to_island = island}, std::move(done));
  self->role_ = Role::acceptor;
  self->request_.value().purpose = Purpose::park;
  return self;
}

std::shared_ptr<Handshake> Handshake::tunnel(Loop& loop, const Network& network,
                                             const std::string& address, Done done) {
  auto self = dial(loop, network, address, {}, std::move(done));
  self->role_ = Role::none;
  return self;
}

void Handshake::connect(const Network& network, std::string address) {
  const Greeting& greeting = opened_.greeting;
  if (is_relayed(address)) {
    opened_.route.relay = address.erase(0, kVia.size());
    request_ = {
        .purpose = Purpose::relay, .to_rank = greeting.to_rank, .to_island = greeting.to_island};
  }
  const bool within_island = greeting.to_island != 0 && greeting.from_island == greeting.to_island;
  proxy_name_ = network.proxy.name();
  connector_ = Connector::open(loop_, network, address, !within_island, [this](Connected result) {
    opened_.route.proxied = result.proxied;
    if (result.socket) return begin(std::move(result.socket));
    opened_.error = result.error;
    opened_.detail = std::move(result.detail);
    conclude();
  });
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
    if (opened_.route.proxied) opened_.detail += ", through " + proxy_name_;
  }
  conclude();
}

bool Handshake::step() {
  if (request_) {
    std::byte spliced{};
    if (!greet() || !move({&spliced, 1}, false)) return false;
    request_.reset();
    phase_ = Phase::write_preamble;
    since_ = clock_now();
  }
  return role_ == Role::none || greet();
}

// With the relay if there is a request for it, and otherwise with the peer.
bool Handshake::greet() {
  const bool dialled = request_ || role_ == Role::dialler;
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
    if (security_.has_token()) stream_->start_tls(security_, dialled);
    phase_ = Phase::tls;
  }
  if (phase_ == Phase::tls) {
    if (security_.has_token() && !stream_->continue_tls()) return false;
    phase_ = Phase::greeting;
  }
  if (phase_ == Phase::spliced) return true;
  if (!move(bytes_of(request_ ? *request_ : opened_.greeting), dialled)) return false;
  if (!dialled) check(opened_.greeting, theirs_);
  if (request_) {
    stream_->drop_tls();
    phase_ = Phase::spliced;
  }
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
  opened_.took = clock_now() - since_;
  done_(std::move(opened_));
}

}  // namespace zeroband
