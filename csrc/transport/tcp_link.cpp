#include "transport/tcp_link.h"

#include <algorithm>

#include "transport/striping.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

// With default socket buffers a connection moves about 3 MB each round trip. One for each 6 ms
// therefore lets an island fill some 4 Gbit/s at any distance.
constexpr std::chrono::microseconds kRoundTripPerStripe = 6ms;
// Past a relay or a proxy a connection's window cannot be seen. This is a cautious guess.
constexpr double kUnseenWindowBytes = 1 << 20;
constexpr size_t kMaxIslandStripes = 32;
constexpr size_t kMaxLinkStripes = 2 * kMaxIslandStripes;
constexpr Time kWaitForPeerToDial = 1s;
constexpr Time kWaitForLowerRank = 250ms;
constexpr Time kWaitBetweenRelays = 250ms;
constexpr Time kLinger = 2s;
// For a new connection: the handshakes' round trips, and this much for a busy machine.
constexpr int kRoundTripsToRedial = 5;
constexpr Time kTimeToRedial = 400ms;
// Until the peer has named its timeout, which may be shorter than this rank's.
constexpr Time kAssumedPeerTimeout = 2s;
constexpr Time kFirstBackOff = 50ms;
constexpr Time kLastBackOff = 1s;
constexpr Time kLongBacklog = 1s;
constexpr Time kLongestShunning = 1h;
constexpr int kTimeoutsBetweenUnrelatedSilences = 3;
// The bits of a serial above these count the links that the sender has made.
constexpr int kSerialBits = 36;

}  // namespace

TcpLink::TcpLink(LinkContext& context, LinkKey key)
    : context_(context), key_(key), next_serial_(++context.links_made << kSerialBits) {}

void TcpLink::want(std::optional<std::string> address, size_t rivals) {
  if (address.has_value() != wanted()) {
    changed_ = heard_ = direct_at_ = clock_now();
    redial_due_.reset();
  }
  address_ = std::move(address);
  rivals_ = std::max<size_t>(rivals, 1);
  dial();
}

void TcpLink::accept(Opened opened) {
  if (stripes_.size() >= kMaxLinkStripes || (opened.route.relay.empty() && shuns_direct())) return;
  const auto stripe = stripes_.insert(stripes_.end(), {.since = clock_now()});
  attach(stripe, std::move(opened));
  stripe->connection->ping();
}

bool TcpLink::needs_relay() const {
  return wanted() && key_.island != context_.island &&
         clock_now() - direct_at_ > std::min(kWaitForPeerToDial, context_.timeout / 4);
}

// Without a relay that works, only for long enough that both ends look for one.
bool TcpLink::shuns_direct() const {
  const auto shunned = context_.shunned_at.find(key_.island);
  const Time now = clock_now();
  if (shunned == context_.shunned_at.end() || now - shunned->second > kLongestShunning)
    return false;
  return now - std::max({shunned->second, changed_, relayed_at_}) < 3 * context_.timeout / 4;
}

// The oldest of those that are up, and a direct one if there is any.
const TcpLink::Stripe* TcpLink::best_stripe() const {
  const Stripe* best = nullptr;
  for (const Stripe& stripe : stripes_) {
    if (stripe.up() && (best == nullptr || (best->relayed() && !stripe.relayed()))) best = &stripe;
  }
  return best;
}

size_t TcpLink::stripes_for(const Stripe& measured) const {
  const auto round_trip = measured.has_one_leg()
                              ? measured.connection->socket().metrics().round_trip
                              : measured.round_trip;
  const size_t for_island =
      std::min(static_cast<size_t>(round_trip / kRoundTripPerStripe), kMaxIslandStripes);
  return std::max<size_t>(2, for_island / rivals_);
}

size_t TcpLink::direct_stripes_to_dial() const {
  if (!address_ || address_->empty() || shuns_direct()) return 0;
  if (key_.island == context_.island) {
    // The lower rank dials. It may not want the link yet, as before its first call, and then the
    // higher one must not time out on it.
    const bool waited = clock_now() - changed_ >= std::min(kWaitForLowerRank, context_.timeout / 4);
    return context_.rank < key_.rank || (waited && !up()) ? 1 : 0;
  }
  const Stripe* measured = best_stripe();
  if (measured == nullptr || measured->relayed()) return 1;
  const bool peer_dials = !std::ranges::all_of(stripes_, &Stripe::dialled) ||
                          clock_now() - measured->since < kWaitForPeerToDial;
  return stripes_for(*measured) / (peer_dials ? 2 : 1);
}

void TcpLink::dial() {
  if (clock_now() >= next_dial_) dial_up_to(direct_stripes_to_dial(), "");
  if (needs_relay() && dials_relays() && clock_now() >= next_relay_dial_) dial_relays();
}

// It tries one relay after another, and stays with the first that leads to the peer.
void TcpLink::dial_relays() {
  if (const Stripe* working = best_stripe()) {
    relays_tried_ = 0;
    if (working->relayed()) dial_up_to(stripes_for(*working), working->route.relay);
  } else if (!context_.relays.empty()) {
    dial_up_to(1, context_.relays[relays_tried_++ % context_.relays.size()]);
    next_relay_dial_ = clock_now() + kWaitBetweenRelays;
  }
}

// With no `relay`, directly.
void TcpLink::dial_up_to(size_t count, const std::string& relay) {
  const Greeting greeting{.purpose = key_.purpose,
                          .from_rank = context_.rank,
                          .to_rank = key_.rank,
                          .from_island = context_.island,
                          .to_island = key_.island};
  auto have = static_cast<size_t>(std::ranges::count_if(
      stripes_, [&](const Stripe& each) { return each.dialled && each.route.relay == relay; }));
  for (; have < count; ++have) {
    const auto stripe = stripes_.insert(
        stripes_.end(), {.route = {.relay = relay}, .dialled = true, .since = clock_now()});
    stripe->handshake =
        Handshake::dial(context_.loop, context_.network, relay.empty() ? *address_ : via(relay),
                        greeting, [this, stripe](Opened opened) {
                          opened.stream ? attach(stripe, std::move(opened)) : cut(stripe);
                        });
  }
}

void TcpLink::attach(StripeRef stripe, Opened opened) {
  const auto checked = [stripe](const auto& handle) {
    try {
      return handle();
    } catch (const PeerError&) {
      stripe->faulty = true;
      throw;
    }
  };
  stripe->handshake.reset();
  stripe->route = std::move(opened.route);
  stripe->since = clock_now();
  stripe->round_trip = opened.took / 2;
  stripe->connection = Connection::open(
      context_.loop, std::move(opened.stream),
      {.on_header = [=,
                     this](const FrameHeader& h) { return checked([&] { return on_header(h); }); },
       .on_frame = [=, this](Frame frame) { checked([&] { on_frame(std::move(frame)); }); },
       .next_frame = [this, stripe] { return next_frame(*stripe); },
       .on_closed = [this, stripe](const PeerError&) { on_closed(stripe); },
       .on_any_header = [this, stripe](const FrameHeader& h) { on_acknowledgement(*stripe, h); }});
  stripe->connection->set_ping(ping_fields());
}

void TcpLink::on_closed(StripeRef stripe) {
  if (stripe->up() && !stripe->relayed()) {
    redial_due_ = clock_now() + kTimeToRedial + (kRoundTripsToRedial * stripe->round_trip);
  }
  cut(stripe);
}

void TcpLink::cut(StripeRef stripe) {
  if (stripe->connection) stripe->connection->close();
  context_.lost_relayed = context_.lost_relayed || (stripe->up() && stripe->relayed());
  if (stripe->dialled && !stripe->up() && stripe->relayed()) {
    next_relay_dial_ = clock_now() + kFirstBackOff;
  } else if (stripe->dialled && !stripe->up()) {
    back_off_ = std::clamp(2 * back_off_, kFirstBackOff, kLastBackOff);
    next_dial_ = clock_now() + back_off_;
  }
  for (Frame& frame : stripe->unacknowledged) {
    const uint64_t serial = frame.header.serial;
    to_resend_.emplace(serial, std::move(frame));
  }
  broken_ = broken_ || stripe->faulty;
  stripes_.erase(stripe);
  wake();
}

void TcpLink::note_silence(const Stripe& stripe) {
  const Time now = clock_now();
  heard_ = now;  // Only now does the link look for another route, so its timeout begins again.
  const Time since_last = now - std::exchange(last_silent_at_, now);
  if (!silent_at_ || since_last > kTimeoutsBetweenUnrelatedSilences * context_.timeout) {
    silent_at_ = now;
  }
  if (now - *silent_at_ <= context_.timeout / 2) return;
  // A path that carries pings and drops large packets would have its frames sent again for ever.
  broken_ = true;
  if (!stripe.relayed() && key_.island != context_.island) context_.shunned_at[key_.island] = now;
}

bool TcpLink::has_frames_for(const Stripe& stripe) const {
  return stripe.up() && queue_.size() + to_resend_.size() > stripe.least_backlog;
}

std::optional<Frame> TcpLink::next_frame(Stripe& stripe) {
  if (!has_frames_for(stripe)) return std::nullopt;
  std::optional<Frame> frame;
  if (!to_resend_.empty()) {
    frame = std::move(to_resend_.extract(to_resend_.begin()).mapped());
  } else {
    frame = queue_.front()();
    if (!frame) return std::nullopt;
    queue_.pop_front();
    frame->header.serial = next_serial_++;
  }
  if (key_.island != context_.island) {
    context_.bytes_sent += sizeof(FrameHeader) + frame->payload.size();
  }
  stripe.unacknowledged.push_back(*frame);
  return frame;
}

void TcpLink::on_acknowledgement(Stripe& stripe, const FrameHeader& header) {
  if (stripe.dialled && !stripe.up()) {
    stripe.round_trip = clock_now() - stripe.since;
    if (!stripe.relayed()) back_off_ = {};
  }
  const size_t open = stripe.unacknowledged.size();
  stripe.acknowledged_bytes += acknowledge(stripe.unacknowledged, header.acknowledged);
  if (stripe.unacknowledged.size() < open) silent_at_.reset();
  if (header.type != FrameType::ping) return;
  // The peer has let its end of the link go and made another, so what it had queued is lost.
  const auto [floor, timeout_ms, unused] = header.as<PingFields>();
  if (timeout_ms != 0) stripe.peer_timeout = Time(std::min<uint64_t>(timeout_ms, UINT32_MAX));
  const uint64_t known = taken_.floor() >> kSerialBits;
  broken_ =
      broken_ || (key_.purpose == Purpose::transfer && known != 0 && floor >> kSerialBits > known);
  taken_.raise_floor(floor);
}

Reception TcpLink::on_header(const FrameHeader& header) {
  if (taken_.contains(header.serial)) return {};
  Reception reception = context_.handlers.on_header(key_, header);
  if (reception.kind == Reception::Kind::skip) taken_.add(header.serial);
  return reception;
}

// Its copy may have come whole over another connection since its header was read.
void TcpLink::on_frame(Frame frame) {
  if (taken_.contains(frame.header.serial)) return;
  taken_.add(frame.header.serial);
  silent_at_.reset();
  context_.handlers.on_frame(key_, std::move(frame));
}

uint64_t TcpLink::lowest_open_serial() const {
  uint64_t lowest = to_resend_.empty() ? next_serial_ : to_resend_.begin()->first;
  for (const Stripe& stripe : stripes_) {
    for (const Frame& frame : stripe.unacknowledged) lowest = std::min(lowest, frame.header.serial);
  }
  return lowest;
}

void TcpLink::send(LazyFrame frame) {
  queue_.push_back(std::move(frame));
  wake();
}

void TcpLink::wake() {
  for (const Stripe& stripe : stripes_) {
    if (has_frames_for(stripe)) stripe.connection->wake();
  }
}

void TcpLink::drop_queued() {
  queue_.clear();
  to_resend_.clear();
  for (Stripe& stripe : stripes_) stripe.unacknowledged.clear();
}

void TcpLink::resume() {
  for (const Stripe& stripe : stripes_) {
    if (stripe.connection) stripe.connection->resume();
  }
}

PingFields TcpLink::ping_fields() const {
  return {lowest_open_serial(), static_cast<uint64_t>(context_.timeout.count())};
}

// No more often than it must: a link has dozens of connections, whose pings can fill a slow one.
void TcpLink::keep_alive(const Stripe& stripe, const PingFields& ping, Time now) {
  Connection& connection = *stripe.connection;
  const Time ping_gap =
      std::min(context_.timeout, stripe.peer_timeout.value_or(kAssumedPeerTimeout)) /
      kBeatsPerTimeout;
  connection.set_ping(ping);
  if (now - connection.spoke() >= ping_gap || connection.owes_acknowledgement()) connection.ping();
  context_.bytes_received.at(static_cast<size_t>(key_.purpose)) += connection.take_bytes_received();
}

// Returns the relay that the link goes through: "" if it is direct, and nothing if it is down.
std::optional<std::string> TcpLink::note_route(Time now) {
  if (!up()) return std::nullopt;
  redial_due_.reset();
  std::string relay = route().relay;
  (relay.empty() ? direct_at_ : relayed_at_) = now;
  return relay;
}

void TcpLink::maintain() {
  const Time now = clock_now();
  const PingFields ping = ping_fields();
  if (ping.floor == next_serial_) drained_at_ = now;
  const std::optional<std::string> relay = note_route(now);
  const bool shuns = shuns_direct();
  for (auto next = stripes_.begin(); next != stripes_.end();) {
    const auto stripe = next++;
    const auto& connection = stripe->connection;
    Time heard = stripe->since;
    if (connection) heard = connection->paused() ? now : connection->heard();
    const bool unwanted = !address_ && now - changed_ > kLinger;
    const bool bettered = stripe->relayed() && relay && stripe->route.relay != *relay;
    if (now - heard > context_.timeout) {
      if (stripe->up()) note_silence(*stripe);
      cut(stripe);
    } else if ((stripe->dialled && (unwanted || bettered)) || (shuns && !stripe->relayed())) {
      cut(stripe);
    } else if (connection) {
      keep_alive(*stripe, ping, now);
      if (stripe->up()) heard_ = std::max(heard_, heard);
    }
  }
  dial();
  if (std::exchange(broken_, false)) context_.handlers.on_break(key_);
}

uint64_t TcpLink::measure(bool busy) {
  uint64_t delivered = 0;
  std::vector<Stripe*> measured;
  std::vector<double> windows;
  std::chrono::duration<double> round_trip{};
  for (Stripe& stripe : stripes_) {
    if (!stripe.up()) continue;
    uint64_t total = stripe.acknowledged_bytes;
    if (stripe.has_one_leg()) {
      if (stripe.connection->socket().peer_is_loopback()) continue;
      const TcpMetrics metrics = stripe.connection->socket().metrics();
      total = std::max(stripe.delivered, metrics.bytes_delivered);
      windows.push_back(static_cast<double>(metrics.window));
      round_trip = metrics.round_trip;
    } else {
      if (measured.empty()) round_trip = stripe.round_trip;
      windows.push_back(kUnseenWindowBytes);
    }
    measured.push_back(&stripe);
    delivered += total - std::exchange(stripe.delivered, total);
  }
  round_trip_ = round_trip.count();
  const auto backlogs = least_backlogs(windows, speed_.bytes_per_second() * round_trip_);
  for (size_t i = 0; i < measured.size(); ++i) measured[i]->least_backlog = backlogs[i];
  wake();
  speed_.sample(clock_now(), busy ? delivered : 0);
  return delivered;
}

bool TcpLink::up() const { return std::ranges::any_of(stripes_, &Stripe::up); }

bool TcpLink::backlogged() const {
  return wanted() && clock_now() - std::max(drained_at_, changed_) > kLongBacklog;
}

Route TcpLink::route() const {
  Route route = best_stripe()->route;
  route.island = key_.island;
  return route;
}

size_t TcpLink::bytes_arriving() const {
  size_t bytes = 0;
  for (const Stripe& stripe : stripes_) {
    if (stripe.connection) bytes += stripe.connection->payload_read();
  }
  return bytes;
}

bool TcpLink::idle() const {
  const bool empty = queue_.empty() && to_resend_.empty();
  return !address_ && stripes_.empty() && (empty || key_.purpose == Purpose::transfer);
}

}  // namespace zeroband
