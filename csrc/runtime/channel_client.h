// The end of the channel on every rank but 0.
//
// All ranks dial at once, and rank 0 drops the handshakes that it has no room for. So a rank dials
// again, and repeats its messages, until it has had a directive.
#pragma once

#include "runtime/rank_channel.h"
#include "runtime/session_config.h"
#include "transport/message_connection.h"

namespace zeroband {

class ChannelClient final : public RankChannel {
 public:
  ChannelClient(Loop& loop, const Network& network, const SessionConfig& config, Deliver deliver);

  void send(RankMessage message) override;
  void leave() override;
  [[nodiscard]] bool drained() const override { return true; }

 private:
  void dial();
  void on_lost(ConnectionError error, const std::string& detail);
  void tick();
  void watch_rank_zero();

  Loop& loop_;
  const Network& network_;
  std::string address_;
  Greeting greeting_;
  Deliver deliver_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  Time dial_until_;
  Time dial_at_{};
  Time longest_pause_;
  std::optional<std::vector<std::string>> backlog_{std::in_place};  // Until the first directive.
  Time heard_{};
  Time silence_{};
  std::optional<MessageConnection> connection_;
  Timer timer_;
};

}  // namespace zeroband
