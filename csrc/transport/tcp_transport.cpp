#include "transport/tcp_transport.h"

namespace zeroband {
namespace {

constexpr size_t kMaxLinks = 8192;

}  // namespace

TcpTransport::TcpTransport(Loop& loop, const Security& security, Id island, uint32_t rank,
                           uint32_t ranks, Time timeout)
    : context_{loop, security, island, rank, timeout}, ranks_(ranks), ticked_(clock_now()) {}

void TcpTransport::want(const std::map<LinkKey, std::string>& addresses) {
  std::map<Purpose, size_t> remote;
  for (const auto& [key, address] : addresses) {
    link(key);
    if (key.island != context_.island) ++remote[key.purpose];
  }
  const size_t rivals =
      ranks_ * std::max({remote[Purpose::round], remote[Purpose::call], size_t{1}});
  for (auto& [key, each] : links_) {
    const auto found = addresses.find(key);
    each.want(found == addresses.end() ? std::nullopt : std::optional(found->second), rivals);
  }
}

void TcpTransport::accept(Opened opened) {
  const Greeting& greeting = opened.greeting;
  if (greeting.to_island != context_.island) return;
  accepts_ = accepts_ || greeting.from_island != context_.island;
  const LinkKey key{greeting.from_island, greeting.from_rank, greeting.purpose};
  if (greeting.to_rank == context_.rank && (links_.size() < kMaxLinks || links_.contains(key))) {
    link(key).accept(std::move(opened.stream));
  }
}

void TcpTransport::drop_queued(Purpose purpose) {
  for (auto& [key, each] : links_) {
    if (key.purpose == purpose) each.drop_queued();
  }
}

void TcpTransport::resume() {
  for (auto& [key, each] : links_) each.resume();
}

void TcpTransport::tick(bool busy) {
  const bool was_stopped = clock_now() - std::exchange(ticked_, clock_now()) > context_.timeout / 2;
  for (auto& [key, each] : links_) was_stopped ? each.excuse_silence() : each.maintain();
  std::erase_if(links_, [](const auto& entry) { return entry.second.idle(); });
  measure(busy);
}

void TcpTransport::measure(bool busy) {
  uint64_t delivered = 0;
  for (auto& [key, each] : links_) {
    if (key.island != context_.island) delivered += each.measure(busy);
  }
  speed_.sample(clock_now(), busy ? delivered : 0);
}

void TcpTransport::end_measuring() {
  for (auto& [key, each] : links_) each.end_measuring();
  speed_.end_operation();
}

bool TcpTransport::up(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found != links_.end() && found->second.up();
}

size_t TcpTransport::queued(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found == links_.end() ? 0 : found->second.queued();
}

Transport::Health TcpTransport::health() const {
  Health health{.accepts = accepts_};
  for (const auto& [key, each] : links_) {
    if (!each.wanted() || each.up()) continue;
    if (each.timed_out()) {
      health.unreachable.insert(key.island);
    } else {
      health.settled = false;
    }
  }
  return health;
}

}  // namespace zeroband
