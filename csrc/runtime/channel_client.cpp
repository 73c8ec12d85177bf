#include "runtime/channel_client.h"

#include "protocol/json.h"

namespace zeroband {

namespace {

constexpr Time kTimeToGetIn{60'000};
// Ranks that all dialled again at once would push out the handshakes under way, and none would end.
// So they spread out over this long for each rank, and over twice as long at each further try.
constexpr Time kPausePerRank{1};
constexpr Time kMaxPause{10'000};

}  // namespace

ChannelClient::ChannelClient(Loop& loop, const Network& network, const SessionConfig& config,
                             Deliver deliver)
    : loop_(loop),
      network_(network),
      address_(config.siblings.at(0)),
      greeting_{.purpose = Purpose::channel,
                .from_rank = config.rank,
                .from_island = config.profile.id,
                .to_island = config.profile.id},
      deliver_(std::move(deliver)),
      heartbeat_timeout_(config.profile.heartbeat_timeout_ms),
      round_timeout_(config.profile.round_timeout_ms),
      dial_until_(clock_now() + std::min(round_timeout_, kTimeToGetIn)),
      longest_pause_(kPausePerRank * config.siblings.size()),
      timer_(loop, kPingPeriod, [this] { tick(); }) {
  dial();
}

void ChannelClient::dial() {
  const auto on_message = [this](std::string_view text) {
    backlog_.reset();
    if (auto directive = parse<Directive>(text)) deliver_(std::move(*directive));
  };
  connection_.emplace(
      loop_, network_, address_, greeting_,
      MessageConnection::Handlers{on_message, std::bind_front(&ChannelClient::on_lost, this)});
  for (const std::string& text : backlog_.value()) connection_->send(text);
}

void ChannelClient::on_lost(ConnectionError error, const std::string& detail) {
  if (backlog_ && error == ConnectionError::unreachable && clock_now() < dial_until_) {
    const Id chance = mix(greeting_.from_rank, static_cast<Id>(clock_now().count()));
    dial_at_ = clock_now() + Time(chance % static_cast<Id>(longest_pause_.count()));
    longest_pause_ = std::min(2 * longest_pause_, kMaxPause);
    return connection_.reset();
  }
  const std::string what = backlog_ ? "cannot be reached at " + address_ : "has exited";
  deliver_(Halt{{"rank 0 of this island " + what + " (" + detail + ")"}});
  leave();
}

void ChannelClient::send(RankMessage message) {
  std::string text = serialise(message);
  if (connection_) connection_->send(text);
  if (backlog_) backlog_->push_back(std::move(text));
}

void ChannelClient::leave() {
  connection_.reset();
  backlog_.reset();
}

void ChannelClient::tick() {
  if (backlog_ && !connection_ && clock_now() >= dial_at_) dial();
  watch_rank_zero();
}

// Silence is counted in ticks, which stop when this process does.
void ChannelClient::watch_rank_zero() {
  if (!connection_) return;
  const bool was_silent = silence_ > heartbeat_timeout_;
  silence_ = connection_->heard() == heard_ ? silence_ + kPingPeriod : Time(0);
  heard_ = connection_->heard();
  const std::string awaited = "rank 0 of this island, which is silent";
  if (was_silent != (silence_ > heartbeat_timeout_)) {
    deliver_(Notice{was_silent ? "" : awaited, true});
  }
  if (silence_ > heartbeat_timeout_ + round_timeout_) deliver_(Halt{gave_up_on({awaited})});
}

}  // namespace zeroband
