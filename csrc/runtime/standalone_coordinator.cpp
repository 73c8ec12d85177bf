#include "runtime/standalone_coordinator.h"

#include <iostream>

namespace zeroband {

StandaloneCoordinator::StandaloneCoordinator(const std::string& run, const std::string& address,
                                             Id id, Time heartbeat_timeout, const Access& access)
    : security_(access.token, access.insecure),
      loop_("zb-control",
            [](const std::string& error) { std::cerr << "zeroband failed: " << error << '\n'; }),
      election_({.run = run,
                 .self = {.id = id, .name = address, .address = address, .standalone = true},
                 .holds_seed = true,
                 .heartbeat_timeout = heartbeat_timeout,
                 .serves_any_run = run.empty()},
                std::nullopt, clock_now()) {
  loop_.call([&] {
    driver_.emplace(loop_, security_, election_, [] {});
    acceptor_.emplace(loop_, security_, access.take_listeners(),
                      [this](Opened opened) { admit(std::move(opened)); });
  });
}

void StandaloneCoordinator::admit(Opened opened) {
  if (opened.stream) {
    if (opened.greeting.purpose == Purpose::control) driver_->accept(std::move(opened.stream));
  } else if (!std::exchange(met_other_release_, true)) {
    std::cerr << "an island was refused: " << opened.detail << '\n';
  }
}

}  // namespace zeroband
