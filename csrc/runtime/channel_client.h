// The end of the channel on every rank but 0.
#pragma once

#include "runtime/rank_channel.h"
#include "runtime/session_config.h"
#include "transport/message_connection.h"

namespace zeroband {

class ChannelClient final : public RankChannel {
 public:
  ChannelClient(Loop& loop, const Network& network, const SessionConfig& config, Deliver deliver);

  void send(RankMessage message) override;
  void leave() override { connection_.reset(); }
  [[nodiscard]] bool drained() const override { return true; }

 private:
  void watch_rank_zero();

  Deliver deliver_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  Time heard_{};
  Time silence_{};
  std::optional<MessageConnection> connection_;
  Timer timer_;
};

}  // namespace zeroband
