#include "transport/tcp_link.h"

#include <algorithm>

#include "transport/striping.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

// With default socket buffers a connection moves about 3 MB each round trip. One for each 6 ms
// therefore lets an island fill some 4 Gbit/s at any distance.
constexpr std::chrono::microseconds kRoundTripPerStripe = 6ms;
constexpr size_t kMaxIslandStripes = 32;
constexpr size_t kMaxLinkStripes = 2 * kMaxIslandStripes;
constexpr Time kWaitForPeerToDial = 1s;
constexpr Time kWaitForLowerRank = 250ms;
constexpr Time kLinger = 2s;
// The peer may have a shorter timeout than this rank.
constexpr Time kLongestPingGap = 250ms;
constexpr Time kFirstBackOff = 50ms;
constexpr Time kLastBackOff = 1s;

}  // namespace

void TcpLink::want(std::optional<std::string> address, size_t rivals) {
  if (address.has_value() != wanted()) changed_ = heard_ = clock_now();
  address_ = std::move(address);
  rivals_ = std::max<size_t>(rivals, 1);
  dial();
}

void TcpLink::accept(std::shared_ptr<Stream> stream) {
  if (stripes_.size() >= kMaxLinkStripes) return;
  const auto stripe = stripes_.insert(stripes_.end(), {.since = clock_now()});
  attach(stripe, std::move(stream));
  stripe->connection->ping();
}

size_t TcpLink::stripes_to_dial() const {
  if (!address_ || address_->empty()) return 0;
  if (key_.island == context_.island) {
    // The lower rank dials. It may not want the link yet, as before its first call, and then the
    // higher one must not time out on it.
    const bool waited = clock_now() - changed_ >= std::min(kWaitForLowerRank, context_.timeout / 4);
    return context_.rank < key_.rank || (waited && !up()) ? 1 : 0;
  }
  const auto measured = std::ranges::find_if(stripes_, &Stripe::up);
  if (measured == stripes_.end()) return 1;
  const auto round_trip = measured->connection->socket().metrics().round_trip;
  const size_t for_island =
      std::min(static_cast<size_t>(round_trip / kRoundTripPerStripe), kMaxIslandStripes);
  const size_t for_link = std::max<size_t>(2, for_island / rivals_);
  const bool peer_dials = !std::ranges::all_of(stripes_, &Stripe::dialled) ||
                          clock_now() - measured->since < kWaitForPeerToDial;
  return peer_dials ? for_link / 2 : for_link;
}

void TcpLink::dial() {
  if (clock_now() < next_dial_) return;
  const size_t target = stripes_to_dial();
  const Greeting greeting{.purpose = key_.purpose,
                          .from_rank = context_.rank,
                          .to_rank = key_.rank,
                          .from_island = context_.island,
                          .to_island = key_.island};
  for (auto have = static_cast<size_t>(std::ranges::count_if(stripes_, &Stripe::dialled));
       have < target; ++have) {
    const auto stripe = stripes_.insert(stripes_.end(), {.dialled = true, .since = clock_now()});
    stripe->handshake = Handshake::dial(
        context_.loop, context_.security, *address_, greeting, [this, stripe](Opened opened) {
          opened.stream ? attach(stripe, std::move(opened.stream)) : cut(stripe);
        });
  }
}

void TcpLink::attach(StripeRef stripe, std::shared_ptr<Stream> stream) {
  stripe->handshake.reset();
  stripe->connection = Connection::open(
      context_.loop, std::move(stream),
      {.on_header = [this](const FrameHeader& h) { return context_.handlers.on_header(key_, h); },
       .on_frame = [this](Frame frame) { context_.handlers.on_frame(key_, std::move(frame)); },
       .next_frame = [this, stripe] { return next_frame(*stripe); },
       .on_closed = [this, stripe](const std::string&) { cut(stripe); }});
}

std::optional<Frame> TcpLink::next_frame(const Stripe& stripe) {
  if (queue_.size() <= stripe.least_backlog || !stripe.up()) return std::nullopt;
  std::optional<Frame> frame = queue_.front()();
  if (!frame) return std::nullopt;
  queue_.pop_front();
  if (key_.island != context_.island) {
    context_.bytes_sent += sizeof(FrameHeader) + frame->payload.size();
  }
  return frame;
}

void TcpLink::cut(StripeRef stripe) {
  const bool was_up = stripe->up();
  if (stripe->connection) stripe->connection->close();
  if (stripe->dialled && !was_up) {
    back_off_ = std::clamp(2 * back_off_, kFirstBackOff, kLastBackOff);
    next_dial_ = clock_now() + back_off_;
  }
  // A donor may reply on a connection whose greeting has not arrived yet.
  const bool carried = was_up || (stripe->connection && key_.purpose == Purpose::transfer);
  stripes_.erase(stripe);
  if (carried) context_.handlers.on_break(key_);
}

void TcpLink::send(LazyFrame frame) {
  queue_.push_back(std::move(frame));
  wake();
}

void TcpLink::wake() {
  for (const Stripe& stripe : stripes_) {
    if (stripe.up() && queue_.size() > stripe.least_backlog) stripe.connection->wake();
  }
}

void TcpLink::resume() {
  for (const Stripe& stripe : stripes_) {
    if (stripe.connection) stripe.connection->resume();
  }
}

void TcpLink::maintain() {
  const Time now = clock_now();
  const Time ping_gap = std::min(context_.timeout / kBeatsPerTimeout, kLongestPingGap);
  for (auto next = stripes_.begin(); next != stripes_.end();) {
    const auto stripe = next++;
    const auto& connection = stripe->connection;
    Time heard = stripe->since;
    if (connection) heard = connection->paused() ? now : connection->heard();
    const bool unwanted = stripe->dialled && !address_ && now - changed_ > kLinger;
    if (unwanted || now - heard > context_.timeout) {
      cut(stripe);
    } else if (connection) {
      if (now - connection->spoke() >= ping_gap) connection->ping();
      if (!stripe->up()) continue;
      heard_ = std::max(heard_, heard);
      back_off_ = {};
    }
  }
  dial();
}

uint64_t TcpLink::measure(bool busy) {
  uint64_t delivered = 0;
  std::vector<Stripe*> measured;
  std::vector<double> windows;
  std::chrono::duration<double> round_trip{};
  for (Stripe& stripe : stripes_) {
    if (!stripe.up() || stripe.connection->socket().peer_is_loopback()) continue;
    const TcpMetrics metrics = stripe.connection->socket().metrics();
    const uint64_t total = std::max(stripe.delivered, metrics.bytes_delivered);
    delivered += total - std::exchange(stripe.delivered, total);
    measured.push_back(&stripe);
    windows.push_back(static_cast<double>(metrics.window));
    round_trip = metrics.round_trip;
  }
  const auto backlogs = least_backlogs(windows, speed_.bytes_per_second() * round_trip.count());
  for (size_t i = 0; i < measured.size(); ++i) measured[i]->least_backlog = backlogs[i];
  wake();
  speed_.sample(clock_now(), busy ? delivered : 0);
  return delivered;
}

bool TcpLink::up() const { return std::ranges::any_of(stripes_, &Stripe::up); }

bool TcpLink::idle() const {
  return !address_ && stripes_.empty() && (queue_.empty() || key_.purpose == Purpose::transfer);
}

}  // namespace zeroband
