// Checks the promises that are about time, in every scenario:
//
// - the run's work never stays below that of the best sound copy that can be reached;
// - every island gets its steps into a round, or fails, by a deadline;
// - SIGTERM ends any wait within two seconds.
#pragma once

#include "site.h"

namespace zeroband::simulation {

class Watchdog {
 public:
  using Sites = std::vector<std::unique_ptr<Site>>;

  explicit Watchdog(Environment& environment) : environment_(environment) {}

  // At every tick.
  void check(const Sites& sites);

 private:
  struct Copy {
    Id holder = 0;
    uint64_t work = 0;
    Time since{};
  };

  [[nodiscard]] bool all_within_reach(const Sites& sites) const;
  void raise_least_work(const Sites& sites, bool within_reach);

  Environment& environment_;
  Copy best_;              // It becomes the least that the run may have, if it stays within reach.
  Id binding_holder_ = 0;  // Of the copy that has become that.
  std::map<Id, Time> excused_;  // By island: when a scenario last kept it from getting on.
  std::map<Id, Time> frozen_;
};

}  // namespace zeroband::simulation
