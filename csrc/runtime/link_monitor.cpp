#include "runtime/link_monitor.h"

namespace zeroband {
namespace {

constexpr size_t kToleratedBreaks = 5;

}  // namespace

void LinkMonitor::on_break(Id island, Time now) {
  Streak& streak = streaks_.try_emplace(island, Streak{now}).first->second;
  // One outage breaks many connections at once, so the breaks must also span the timeout.
  if (++streak.breaks >= kToleratedBreaks && now - streak.began > timeout_) streak.unusable = true;
}

std::optional<Heartbeat> LinkMonitor::tick(Time now) {
  auto [unreachable, settled, accepts, backlogged, routes, hung_up] = transport_.health();
  for (const auto& [island, streak] : streaks_) {
    if (streak.unusable) unreachable.insert(island);
  }
  LinkHealth health{{unreachable.begin(), unreachable.end()},
                    settled,
                    accepts,
                    {backlogged.begin(), backlogged.end()}};
  for (auto& [island, route] : routes) health.routes.push_back(std::move(route));
  health.hung_up.assign(hung_up.begin(), hung_up.end());
  if (health == reported_ && now - reported_at_ < heartbeat_period(timeout_)) return std::nullopt;
  reported_ = std::move(health);
  reported_at_ = now;
  metrics_.bytes_sent = transport_.bytes_sent();
  metrics_.bytes_received =
      transport_.bytes_received(Purpose::round) + transport_.bytes_received(Purpose::call);
  metrics_.bytes_fetched = transport_.bytes_received(Purpose::transfer);
  metrics_.bytes_per_second = transport_.bytes_per_second();
  metrics_.speeds = transport_.speeds();
  return Heartbeat{reported_, metrics_};
}

}  // namespace zeroband
