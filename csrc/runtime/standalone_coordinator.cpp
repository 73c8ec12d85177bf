#include "runtime/standalone_coordinator.h"

#include <iostream>

namespace zeroband {

StandaloneCoordinator::StandaloneCoordinator(const std::string& run, const std::string& address,
                                             Id id, Time heartbeat_timeout, const Access& access)
    : network_(access.network()),
      loop_("zb-control",
            [](const std::string& error) { std::cerr << "zeroband failed: " << error << '\n'; }),
      election_({.run = run,
                 .self = {.id = id, .name = address, .address = address, .standalone = true},
                 .holds_seed = true,
                 .heartbeat_timeout = heartbeat_timeout,
                 .serves_any_run = run.empty()},
                std::nullopt, clock_now()) {
  loop_.call([&] {
    driver_.emplace(loop_, network_, election_, [] {});
    relay_.emplace(loop_, network_, [] { return std::string(); });
    acceptor_.emplace(loop_, network_.security, access.take_listeners(),
                      [this](const Opened& opened) { admit(opened); });
  });
}

void StandaloneCoordinator::admit(const Opened& opened) {
  if (opened.stream) {
    if (opened.greeting.purpose == Purpose::control) driver_->accept(opened);
    if (opened.greeting.is_for_relay()) relay_->accept(opened);
  } else if (!std::exchange(met_other_release_, true)) {
    std::cerr << "an island was refused: " << opened.detail << '\n';
  }
}

}  // namespace zeroband
