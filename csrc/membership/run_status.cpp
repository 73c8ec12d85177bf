#include "membership/run_status.h"

#include "diloco/plan.h"
#include "membership/steering.h"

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

void overrule(std::vector<Setting>& settings, const std::vector<Setting>& changes) {
  for (const Setting& change : changes) {
    const auto found = std::ranges::find(settings, change.name, &Setting::name);
    if (found == settings.end()) {
      settings.push_back(change);
    } else {
      found->value = change.value;
    }
  }
}

uint64_t values_in(const Model& model) {
  uint64_t values = 0;
  for (const Parameter& each : model.parameters) {
    uint64_t count = 1;
    for (const int64_t extent : each.shape) count *= static_cast<uint64_t>(extent);
    values += count;
  }
  return values;
}

// Those of the launch, with what the script and `zeroband set` have changed since.
std::vector<Setting> settings_in_force(const Roster& roster) {
  if (roster.islands.empty()) return {};
  std::vector<Setting> settings = roster.islands.back().profile.settings;
  const auto offering = std::ranges::find_if(
      roster.islands, [](const IslandRecord& island) { return island.offer.has_value(); });
  if (offering == roster.islands.end()) return settings;
  overrule(settings, roster.state.id != 0 ? roster.terms.settings : offering->offer->settings);
  overrule(settings, roster.state.amendment.settings);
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
                   .events = log.past(now),
                   .agreement = roster.agreement,
                   .orders = roster.orders,
                   .orders_known = orders_are_known(roster)};
  if (const Offer* offer = roster.offer()) {
    status.policy = amended(offer->policy, roster.state.amendment);
    status.shared_values = values_in(offer->model);
    status.frozen_values = offer->frozen_values;
  }
  for (const IslandRecord& island : roster.islands) {
    const Report& report = island.report();
    status.islands.push_back(
        {island.view, activity_of(island, now), report.metrics, report.routes, report.unreachable});
  }
  return status;
}

}  // namespace zeroband
