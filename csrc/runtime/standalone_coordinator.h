// A coordinator and relay with no island of its own: `zeroband coordinator`.
#pragma once

#include "runtime/access.h"
#include "runtime/control_driver.h"
#include "transport/acceptor.h"
#include "transport/relay.h"

namespace zeroband {

class StandaloneCoordinator {
 public:
  // With no run's name, it serves whichever run comes first.
  StandaloneCoordinator(const std::string& run, const std::string& address, Id id,
                        Time heartbeat_timeout, const Access& access);
  StandaloneCoordinator(const StandaloneCoordinator&) = delete;
  StandaloneCoordinator& operator=(const StandaloneCoordinator&) = delete;
  ~StandaloneCoordinator() { loop_.stop(); }

 private:
  void admit(const Opened& opened);

  Network network_;
  Loop loop_;
  Election election_;
  std::optional<ControlDriver> driver_;
  std::optional<Relay> relay_;
  std::optional<Acceptor> acceptor_;
  bool met_other_release_ = false;
};

}  // namespace zeroband
