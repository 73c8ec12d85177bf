// Rank 0's end of the channel. The island's side of the protocol runs here.
#pragma once

#include "membership/rank_barrier.h"
#include "runtime/control_driver.h"
#include "runtime/rank_channel.h"
#include "runtime/session_config.h"

namespace zeroband {

class ChannelServer final : public RankChannel {
 public:
  ChannelServer(Loop& loop, const Network& network, const SessionConfig& config, Deliver deliver);

  void send(RankMessage message) override { hear(0, std::move(message)); }
  void accept(const Opened& opened) override;
  void update_island(const std::function<void(IslandProtocol&)>& change) override;
  [[nodiscard]] std::string coordinator_address() const override { return election_.followed(); }
  void leave() override;
  [[nodiscard]] bool drained() const override;

 private:
  struct Client {
    std::optional<MessageConnection> connection;
    std::optional<std::vector<Buffer>> backlog{std::in_place};  // Until the rank connects.
  };

  void hear(uint32_t rank, RankMessage message);
  void send_directives();
  void tick();

  Loop& loop_;
  Id island_;
  Deliver deliver_;
  std::vector<Client> clients_;  // By rank; the first is not used.
  Election election_;
  RankBarrier barrier_;
  ControlDriver driver_;
  Timer timer_;
};

}  // namespace zeroband
