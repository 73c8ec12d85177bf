// The private channel between an island's ranks: a star around rank 0, on the control thread.
// It never uses the script's process groups, so no wait here can trip their watchdogs.
#pragma once

#include "membership/island_protocol.h"
#include "protocol/channel.h"
#include "transport/handshake.h"

namespace zeroband {

class RankChannel {
 public:
  // Gets this rank's directives, in order.
  using Deliver = std::function<void(Directive)>;
  // Rank 0 pings the others this often.
  static constexpr Time kPingPeriod{200};

  virtual ~RankChannel() = default;
  // To rank 0.
  virtual void send(RankMessage message) = 0;
  // These three take effect on rank 0 only.
  virtual void accept(const Opened& /*opened*/) {}
  virtual void update_island(const std::function<void(IslandProtocol&)>& /*change*/) {}
  [[nodiscard]] virtual std::string coordinator_address() const { return ""; }
  // Leaves the run; drained() turns true once the others have been told.
  virtual void leave() = 0;
  [[nodiscard]] virtual bool drained() const = 0;
};

}  // namespace zeroband
