#include "runtime/channel_client.h"

#include "protocol/json.h"

namespace zeroband {

ChannelClient::ChannelClient(Loop& loop, const Network& network, const SessionConfig& config,
                             Deliver deliver)
    : deliver_(std::move(deliver)),
      heartbeat_timeout_(config.profile.heartbeat_timeout_ms),
      round_timeout_(config.profile.round_timeout_ms),
      timer_(loop, kPingPeriod, [this] { watch_rank_zero(); }) {
  const std::string& address = config.siblings.at(0);
  const auto on_message = [this](std::string_view text) {
    if (auto directive = parse<Directive>(text)) deliver_(std::move(*directive));
  };
  const auto on_lost = [this, address](ConnectionError /*error*/, const std::string& detail) {
    const std::string what =
        connection_->connected() ? "has exited" : "cannot be reached at " + address;
    deliver_(Halt{{"rank 0 of this island " + what + " (" + detail + ")"}});
    connection_.reset();
  };
  const Greeting greeting{.purpose = Purpose::channel,
                          .from_rank = config.rank,
                          .from_island = config.profile.id,
                          .to_island = config.profile.id};
  connection_.emplace(loop, network, address, greeting,
                      MessageConnection::Handlers{on_message, on_lost});
}

void ChannelClient::send(RankMessage message) {
  if (connection_) connection_->send(serialise(message));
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
