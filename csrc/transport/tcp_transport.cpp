#include "transport/tcp_transport.h"

namespace zeroband {
namespace {

constexpr size_t kMaxLinks = 8192;

}  // namespace

TcpTransport::TcpTransport(Loop& loop, const Network& network, Id island, uint32_t rank,
                           uint32_t ranks, Time timeout)
    : context_{loop, network, island, rank, timeout},
      ranks_(ranks),
      listener_(loop, network, island, rank, timeout,
                [this](Opened opened) { accept(std::move(opened)); }),
      ticked_(clock_now()) {}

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
  const bool carries_data = greeting.purpose > Purpose::channel && !greeting.is_for_relay();
  if (!carries_data || greeting.to_island != context_.island) return;
  accepts_ = accepts_ || (greeting.from_island != context_.island && opened.route.relay.empty());
  const LinkKey key{greeting.from_island, greeting.from_rank, greeting.purpose};
  if (greeting.to_rank == context_.rank && (links_.size() < kMaxLinks || links_.contains(key))) {
    link(key).accept(std::move(opened));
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
  drop_idle_links();
  const bool awaited =
      std::ranges::any_of(links_, [](const auto& entry) { return entry.second.awaits_relay(); });
  if (std::exchange(context_.lost_relayed, false)) listener_.renew();
  listener_.maintain(std::span(context_.relays).first(awaited ? context_.relays.size() : 0));
  measure(busy);
}

// A transfer link goes with the requests that it still has, and the download must ask again.
void TcpTransport::drop_idle_links() {
  std::vector<LinkKey> idle;
  for (const auto& [key, each] : links_) {
    if (each.idle()) idle.push_back(key);
  }
  for (const LinkKey& key : idle) {
    links_.erase(key);
    if (key.purpose == Purpose::transfer) context_.handlers.on_break(key);
  }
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

size_t TcpTransport::bytes_arriving(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found == links_.end() ? 0 : found->second.bytes_arriving();
}

std::vector<Speed> TcpTransport::speeds() const {
  std::map<Id, Speed> by_island;
  for (const auto& [key, each] : links_) {
    if (key.island == context_.island || key.purpose != Purpose::round || !each.up()) continue;
    by_island[key.island] += {key.island, each.bytes_per_second(), each.round_trip()};
  }
  return first_speeds(by_island);
}

Transport::Health TcpTransport::health() const {
  Health health{.accepts = accepts_};
  for (const auto& [key, each] : links_) {
    if (!each.wanted()) continue;
    const bool remote = key.island != context_.island;
    if (remote && key.purpose != Purpose::transfer && each.backlogged()) {
      health.backlogged.insert(key.island);
    }
    if (each.up()) {
      const Route route = each.route();
      if (!route.relay.empty() || route.proxied) health.routes.emplace(key.island, route);
    } else if (each.timed_out()) {
      health.unreachable.insert(key.island);
    } else {
      health.settled = false;
      if (each.hung_up()) health.hung_up.insert(key.island);
    }
  }
  for (const auto& [key, each] : links_) {
    if (each.up()) health.hung_up.erase(key.island);
  }
  return health;
}

}  // namespace zeroband
