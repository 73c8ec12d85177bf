#include "membership/run_status.h"

namespace zeroband {
namespace {

constexpr size_t kRememberedEvents = 32;

const char* activity_of(const IslandRecord& island, Time now) {
  if (now - island.heard > island.heartbeat_timeout() / 2) return "silent";
  if (island.excused_until && !island.active() && !island.report().operation) return "late";
  if (island.view.behind) return "fetching state";
  if (island.view.blocked) return "waiting";
  if (island.report().operation) return island.pending(OpKind::call) ? "in a call" : "in a round";
  if (island.active()) return "training";
  return island.report().live ? "late" : "starting";
}

// Those of the launch, with what the script has changed since.
std::vector<Setting> settings_in_force(const Roster& roster) {
  if (roster.islands.empty()) return {};
  std::vector<Setting> settings = roster.islands.back().profile.settings;
  const auto offering = std::ranges::find_if(
      roster.islands, [](const IslandRecord& island) { return island.offer.has_value(); });
  if (offering == roster.islands.end()) return settings;
  for (const Setting& offered :
       roster.state.id != 0 ? roster.terms.settings : offering->offer->settings) {
    const auto launched = std::ranges::find(settings, offered.name, &Setting::name);
    if (launched == settings.end()) {
      settings.push_back(offered);
    } else {
      launched->value = offered.value;
    }
  }
  return settings;
}

}  // namespace

void EventLog::add(Time now, const std::vector<Event>& events) {
  for (const Event& event : events) events_.emplace_back(now, event);
  while (events_.size() > kRememberedEvents) events_.pop_front();
}

std::vector<PastEvent> EventLog::past(Time now) const {
  std::vector<PastEvent> past;
  past.reserve(events_.size());
  for (const auto& [when, event] : events_) {
    past.push_back({std::chrono::duration<double>(now - when).count(), event});
  }
  return past;
}

RunStatus status_of(const Roster& roster, const EventLog& log, Time now) {
  RunStatus status{.protocol = roster.protocol(),
                   .state = roster.state,
                   .settings = settings_in_force(roster),
                   .events = log.past(now)};
  for (const IslandRecord& island : roster.islands) {
    const Report& report = island.report();
    status.islands.push_back(
        {island.view, activity_of(island, now), report.metrics, report.routes, report.unreachable});
  }
  return status;
}

}  // namespace zeroband
