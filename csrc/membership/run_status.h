// What `zeroband status` is told.
#pragma once

#include <deque>

#include "membership/roster.h"

namespace zeroband {

// The latest events, with their times.
class EventLog {
 public:
  void add(Time now, const std::vector<Event>& events);
  [[nodiscard]] std::vector<PastEvent> past(Time now) const;

 private:
  std::deque<std::pair<Time, Event>> events_;
};

// The caller adds the run's name, the coordinator's, and whom it waits for.
RunStatus status_of(const Roster& roster, const EventLog& log, Time now);

}  // namespace zeroband
