#include "transport/connector.h"

#include <algorithm>
#include <cerrno>

namespace zeroband {
namespace {

// Sites that can go direct often have a proxy set too, for their package downloads.
constexpr Time kDirectHeadStart{250};
constexpr Time kTimeForPeerToSpeak{1000};
constexpr size_t kMaxResponseBytes = 16384;
constexpr size_t kMaxDirectAddresses = 16384;
constexpr std::chrono::seconds kFailuresBelievedFor{10};

}  // namespace

void DirectAddresses::add(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  if (failing_since_.size() == kMaxDirectAddresses) failing_since_.clear();
  failing_since_[address].reset();
}

bool DirectAddresses::note_failure(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  const auto found = failing_since_.find(address);
  if (found == failing_since_.end()) return false;
  const Time since = found->second.value_or(clock_now());
  found->second = since;
  return clock_now() - since < kFailuresBelievedFor;
}

std::shared_ptr<Connector> Connector::open(Loop& loop, const Network& network,
                                           const std::string& address, bool may_use_proxy,
                                           Done done) {
  auto self = std::make_shared<Connector>(loop, network, address, std::move(done));
  if (may_use_proxy && !network.security.loopback_only() && network.proxy.serves(address)) {
    self->proxy_may_help_ = true;
    self->proxy_timer_.emplace(loop, kDirectHeadStart, [raw = self.get()] { raw->dial_proxy(); });
  }
  loop.resolve(address, [weak = std::weak_ptr(self)](const std::vector<SocketAddress>& found,
                                                     std::string error) {
    if (const auto alive = weak.lock(); alive && alive->done_) {
      alive->failure_.detail = std::move(error);
      alive->connect(found);
    }
  });
  return self;
}

void Connector::connect(const std::vector<SocketAddress>& addresses) {
  for (const SocketAddress& address : addresses) {
    if (network_.security.loopback_only() && !address.is_loopback()) {
      failure_.error = ConnectionError::rejected;
      failure_.detail = "without ZEROBAND_TOKEN only loopback is used";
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
  if (candidates_.empty()) on_direct_failure();
}

void Connector::note_failure(int error) {
  if (failure_.error == ConnectionError::no_server) return;
  failure_.error =
      error == ECONNREFUSED ? ConnectionError::no_server : ConnectionError::unreachable;
  failure_.detail = error_text(error);
}

void Connector::on_connected(std::list<Candidate>::iterator candidate) {
  if (const int error = candidate->socket.error(); error != 0) return drop(candidate, error);
  if (!proxy_may_help_) return conclude({.socket = std::move(candidate->socket)});
  // A firewall may accept in place of the peer, which always speaks first.
  candidate->open = true;
  stop_proxy();
  proxy_timer_.emplace(loop_, kTimeForPeerToSpeak, [this] { dial_proxy(); });
  await_peer(candidate);
}

void Connector::await_peer(std::list<Candidate>::iterator candidate) {
  if (candidate->socket.is_quiet()) {
    return candidate->watch.value().when_readable([this, candidate] { await_peer(candidate); });
  }
  if (!candidate->socket.has_input()) return drop(candidate, ECONNRESET);
  network_.direct.add(address_);
  conclude({.socket = std::move(candidate->socket)});
}

void Connector::drop(std::list<Candidate>::iterator candidate, int error) {
  note_failure(error);
  candidates_.erase(candidate);
  if (candidates_.empty()) on_direct_failure();
}

void Connector::on_direct_failure() {
  direct_failed_ = true;
  if (proxy_may_help_ && !network_.direct.note_failure(address_)) {
    if (!to_proxy_) dial_proxy();
    return;
  }
  if (!proxy_failure_.empty()) failure_.detail += "; " + proxy_failure_;
  conclude(std::move(failure_));
}

void Connector::dial_proxy() {
  proxy_timer_.reset();
  to_proxy_ = open(loop_, network_, network_.proxy.address, false,
                   [this](Connected connected) { ask_proxy(std::move(connected)); });
}

void Connector::ask_proxy(Connected connected) {
  if (!connected.socket) return on_proxy_failure(connected.detail);
  tunnel_.emplace(std::move(connected.socket));
  tunnel_watch_.emplace(loop_, tunnel_->socket().descriptor());
  const std::string request = network_.proxy.connect_request(address_);
  try {
    if (tunnel_->write(std::as_bytes(std::span(request))) != request.size()) {
      throw PeerError("the request is too long");
    }
  } catch (const PeerError& error) {
    return on_proxy_failure(error.what());
  }
  read_response();
}

// A byte at a time, because the peer's first bytes follow the response at once.
void Connector::read_response() {
  try {
    while (!response_.ends_with("\r\n\r\n")) {
      if (response_.size() == kMaxResponseBytes) throw PeerError("its answer is too long");
      std::byte next{};
      if (tunnel_->read({&next, 1}) == 0) {
        return tunnel_watch_->when_readable([this] { read_response(); });
      }
      response_ += static_cast<char>(next);
    }
    if (const std::string refusal = refusal_in(response_); !refusal.empty()) {
      throw PeerError(refusal);
    }
  } catch (const PeerError& error) {
    return on_proxy_failure(error.what());
  }
  conclude({.socket = tunnel_->release(), .proxied = true});
}

// The direct try may be in a black hole, and gets only a little longer, so that the user hears why.
void Connector::on_proxy_failure(const std::string& detail) {
  proxy_failure_ = network_.proxy.name() + ": " + detail;
  proxy_may_help_ = false;
  stop_proxy();
  if (direct_failed_) return on_direct_failure();
  const auto silent = std::ranges::find_if(candidates_, &Candidate::open);
  if (silent != candidates_.end()) return conclude({.socket = std::move(silent->socket)});
  proxy_timer_.emplace(loop_, 8 * kDirectHeadStart,
                       [this] { conclude({.detail = "no answer; " + proxy_failure_}); });
}

void Connector::stop_proxy() {
  proxy_timer_.reset();
  tunnel_watch_.reset();
  tunnel_.reset();
  to_proxy_.reset();
  response_.clear();
}

void Connector::conclude(Connected result) {
  const auto self = shared_from_this();  // The callback may drop the owner's reference.
  candidates_.clear();
  stop_proxy();
  std::exchange(done_, nullptr)(std::move(result));
}

}  // namespace zeroband
