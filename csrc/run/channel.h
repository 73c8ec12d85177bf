// The private channel between an island's ranks: a star around rank 0, on the control loop.
// It never uses the script's process groups, so no wait here can trip their watchdogs.
#pragma once

#include "run/switchboard.h"
#include "run/wire.h"

namespace zeroband {

class Channel {
 public:
  using Deliver = std::function<void(Directive)>;

  virtual ~Channel() = default;
  virtual void tell_leader(RankMessage message) = 0;
  virtual void accept(const Opened& /*opened*/) {}
  // Takes effect on rank 0 only, where the member lives.
  virtual void update_member(const std::function<void(Member&)>& /*change*/) {}
  // Leaves the run; drained() turns true once the others have been told.
  virtual void leave() = 0;
  [[nodiscard]] virtual bool drained() const = 0;
};

// `deliver` gets this rank's directives, in order.
std::unique_ptr<Channel> open_channel(Loop& loop, const Security& security,
                                      const IslandConfig& config, Channel::Deliver deliver);

}  // namespace zeroband
