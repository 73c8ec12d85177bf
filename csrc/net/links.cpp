#include "net/links.h"

#include <algorithm>

#include "plan/striping.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

// With default socket buffers a connection moves about 3 MB each round trip. One for each 6 ms
// therefore lets an island fill some 4 Gbit/s at any distance.
constexpr std::chrono::microseconds kRoundTripPerStrand = 6ms;
constexpr size_t kMaxIslandStrands = 32;
constexpr size_t kMaxLinkStrands = 2 * kMaxIslandStrands;
constexpr size_t kMaxLinks = 4096;
constexpr auto kWaitForPeerToDial = 1s;
constexpr auto kLinger = 2s;
// The peer may have a shorter timeout than this rank.
constexpr std::chrono::milliseconds kLongestPingGap = 250ms;
constexpr std::chrono::milliseconds kFirstBackOff = 50ms;
constexpr std::chrono::milliseconds kLastBackOff = 1s;

}  // namespace

Links::Links(Loop& loop, const Security& security, uint64_t island, uint32_t rank, uint32_t ranks,
             std::chrono::milliseconds timeout, Handlers handlers)
    : loop_(loop),
      security_(security),
      island_(island),
      rank_(rank),
      ranks_(ranks),
      timeout_(timeout),
      handlers_(std::move(handlers)),
      ticked_(clock_now()) {}

void Links::want(const std::map<LinkKey, std::string>& addresses) {
  for (const auto& [key, address] : addresses) links_[key];
  remote_links_ = 0;
  for (auto& [key, link] : links_) {
    const auto found = addresses.find(key);
    const bool wanted = found != addresses.end();
    if (wanted != link.address.has_value()) link.changed = link.heard = clock_now();
    link.address = wanted ? std::optional(found->second) : std::nullopt;
    if (wanted && key.island != island_ && key.purpose == Purpose::exchange) ++remote_links_;
  }
  for (auto& [key, link] : links_) dial(key, link);
}

void Links::accept(Opened opened) {
  const Greeting& greeting = opened.greeting;
  const LinkKey key{greeting.from_island, greeting.from_rank, greeting.purpose};
  if (greeting.to_island != island_ || greeting.to_rank != rank_ ||
      (links_.size() >= kMaxLinks && !links_.contains(key))) {
    return;
  }
  auto& strands = links_[key].strands;
  if (strands.size() >= kMaxLinkStrands) return;
  const auto strand = strands.insert(strands.end(), {.since = clock_now()});
  attach(key, strand, std::move(opened.stream));
  strand->connection->ping();
}

size_t Links::strands_to_dial(const LinkKey& key, const Link& link) const {
  if (!link.address || link.address->empty()) return 0;
  if (key.island == island_) return rank_ < key.rank ? 1 : 0;
  const auto measured = std::ranges::find_if(link.strands, &Strand::up);
  if (measured == link.strands.end()) return 1;
  const auto round_trip = measured->connection->socket().figures().round_trip;
  const size_t for_island =
      std::min(static_cast<size_t>(round_trip / kRoundTripPerStrand), kMaxIslandStrands);
  const size_t for_link =
      std::max<size_t>(2, for_island / (ranks_ * std::max<size_t>(remote_links_, 1)));
  const bool peer_dials = !std::ranges::all_of(link.strands, &Strand::dialled) ||
                          clock_now() - measured->since < kWaitForPeerToDial;
  return peer_dials ? for_link / 2 : for_link;
}

void Links::dial(const LinkKey& key, Link& link) {
  if (clock_now() < link.next_dial) return;
  const size_t wanted = strands_to_dial(key, link);
  for (auto have = static_cast<size_t>(std::ranges::count_if(link.strands, &Strand::dialled));
       have < wanted; ++have) {
    const auto strand =
        link.strands.insert(link.strands.end(), {.dialled = true, .since = clock_now()});
    const Greeting greeting{key.purpose, rank_, key.rank, 0, island_, key.island};
    strand->handshake = Handshake::dial(loop_, security_, link.address.value_or(""), greeting,
                                        [this, key, strand](Opened opened) {
                                          if (opened.stream) {
                                            attach(key, strand, std::move(opened.stream));
                                          } else {
                                            cut(key, strand);
                                          }
                                        });
  }
}

void Links::attach(const LinkKey& key, StrandRef strand, std::shared_ptr<Stream> stream) {
  strand->handshake.reset();
  const auto next_frame = [this, key, strand]() -> std::optional<Frame> {
    auto& queue = links_.at(key).queue;
    if (queue.size() <= strand->least_backlog || !strand->up()) return std::nullopt;
    const LazyFrame make = std::move(queue.front());
    queue.pop_front();
    Frame frame = make();
    if (key.island != island_) bytes_sent_ += sizeof(FrameHeader) + frame.payload.size();
    return frame;
  };
  strand->connection = Connection::open(
      loop_, std::move(stream),
      {.on_header = [this, key](const FrameHeader& h) { return handlers_.on_header(key, h); },
       .on_frame = [this, key](Frame frame) { handlers_.on_frame(key, std::move(frame)); },
       .next_frame = next_frame,
       .on_closed = [this, key, strand](const std::string&) { cut(key, strand); }});
}

void Links::cut(const LinkKey& key, StrandRef strand) {
  Link& link = links_.at(key);
  const bool was_up = strand->up();
  if (strand->connection) strand->connection->close();
  if (strand->dialled && !was_up) {
    link.back_off = std::clamp(2 * link.back_off, kFirstBackOff, kLastBackOff);
    link.next_dial = clock_now() + link.back_off;
  }
  // A donor may reply on a connection whose greeting has not arrived yet.
  const bool carried = was_up || (strand->connection && key.purpose == Purpose::transfer);
  link.strands.erase(strand);
  if (carried) handlers_.on_break(key);
}

void Links::send(const LinkKey& key, LazyFrame frame) {
  Link& link = links_[key];
  link.queue.push_back(std::move(frame));
  for (const Strand& strand : link.strands) {
    if (strand.up()) strand.connection->wake();
  }
}

void Links::drop_queued(Purpose purpose) {
  for (auto& [key, link] : links_) {
    if (key.purpose == purpose) link.queue.clear();
  }
}

void Links::resume() {
  for (auto& [key, link] : links_) {
    for (const Strand& strand : link.strands) {
      if (strand.connection) strand.connection->resume();
    }
  }
}

void Links::maintain(const LinkKey& key, Link& link) {
  const Time now = clock_now();
  for (auto next = link.strands.begin(); next != link.strands.end();) {
    const auto strand = next++;
    const auto& connection = strand->connection;
    Time heard = strand->since;
    if (connection) heard = connection->paused() ? now : connection->heard();
    const bool unwanted = strand->dialled && !link.address && now - link.changed > kLinger;
    if (unwanted || now - heard > timeout_) {
      cut(key, strand);
    } else if (connection) {
      if (now - connection->spoke() >= std::min(timeout_ / 8, kLongestPingGap)) connection->ping();
      if (!strand->up()) continue;
      link.heard = std::max(link.heard, heard);
      link.back_off = {};
    }
  }
  dial(key, link);
}

void Links::tick() {
  // After a stop of this process, the silence was its own.
  const bool paused = clock_now() - std::exchange(ticked_, clock_now()) > timeout_ / 2;
  for (auto& [key, link] : links_) {
    if (paused) {
      link.heard = ticked_;
    } else {
      maintain(key, link);
    }
  }
  std::erase_if(links_, [](const auto& entry) {
    const Link& link = entry.second;
    return !link.address && link.strands.empty() &&
           (link.queue.empty() || entry.first.purpose == Purpose::transfer);
  });
}

bool Links::up(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found != links_.end() && std::ranges::any_of(found->second.strands, &Strand::up);
}

size_t Links::queued(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found == links_.end() ? 0 : found->second.queue.size();
}

Links::Health Links::health() const {
  Health health;
  for (const auto& [key, link] : links_) {
    if (!link.address || up(key)) continue;
    if (clock_now() - link.heard > timeout_) {
      health.unreachable.insert(key.island);
    } else {
      health.settled = false;
    }
  }
  return health;
}

// Returns the bytes that have arrived since the last call.
uint64_t Links::gauge(Link& link) {
  uint64_t delivered = 0;
  std::vector<Strand*> strands;
  std::vector<double> windows;
  std::chrono::duration<double> round_trip{};
  for (Strand& strand : link.strands) {
    if (!strand.up() || strand.connection->socket().peer_is_loopback()) continue;
    const TcpFigures figures = strand.connection->socket().figures();
    const uint64_t total = std::max(strand.delivered, figures.bytes_delivered);
    delivered += total - std::exchange(strand.delivered, total);
    strands.push_back(&strand);
    windows.push_back(static_cast<double>(figures.window));
    round_trip = figures.round_trip;
  }
  const auto backlogs = least_backlogs(windows, link.speed.bytes_per_second() * round_trip.count());
  for (size_t i = 0; i < strands.size(); ++i) {
    strands[i]->least_backlog = backlogs[i];
    if (link.queue.size() > backlogs[i]) strands[i]->connection->wake();
  }
  return delivered;
}

void Links::measure(bool busy) {
  const Time now = clock_now();
  uint64_t total = 0;
  for (auto& [key, link] : links_) {
    if (key.island == island_) continue;
    const uint64_t delivered = gauge(link);
    link.speed.sample(now, busy ? delivered : 0);
    total += delivered;
  }
  speed_.sample(now, busy ? total : 0);
}

void Links::end_operation() {
  for (auto& [key, link] : links_) link.speed.end_operation();
  speed_.end_operation();
}

}  // namespace zeroband
