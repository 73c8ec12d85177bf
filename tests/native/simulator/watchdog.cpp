#include "watchdog.h"

#include "violation.h"

namespace zeroband::simulation {
namespace {

// An address that has been found dead is probed again after five seconds.
constexpr Time kTimeToFindACopy = 7s;
constexpr Time kTimeToHeedSigterm = 2s;

}  // namespace

bool Watchdog::all_within_reach(const Sites& sites) const {
  return environment_.blocked.empty() && sites[environment_.conditions.seed_slot()] &&
         std::ranges::none_of(sites,
                              [](const auto& site) { return site && site->has_frozen_rank(); });
}

// The observers compare each commit with `least_work`.
void Watchdog::raise_least_work(const Sites& sites, bool within_reach) {
  const auto is_reached = [&](Id holder) {
    return within_reach && std::ranges::any_of(sites, [&](const auto& site) {
             return site && site->id == holder && !site->observer.halted &&
                    !site->observer.terminated;
           });
  };
  if (!is_reached(binding_holder_)) environment_.least_work = 0;
  if (is_reached(best_.holder)) {
    if (environment_.now() - best_.since < kTimeToFindACopy) return;
    environment_.least_work = best_.work;
    binding_holder_ = best_.holder;
  }
  best_ = {};
  for (const auto& site : sites) {
    if (!site || site->observer.state.id == 0 || site->observer.state.work <= best_.work) continue;
    best_ = {site->id, site->observer.state.work, environment_.now()};
  }
}

void Watchdog::check(const Sites& sites) {
  const Time now = environment_.now();
  const Conditions& conditions = environment_.conditions;
  const bool within_reach = all_within_reach(sites);
  raise_least_work(sites, within_reach);

  const auto is_held = [&](const auto& site) {
    return site && site->script && site->script->training_until > now + 1s;
  };
  // With a round timeout of minutes, no scenario lasts until an island gives up on the others.
  const bool may_wait =
      !conditions.times_out() && (!within_reach || std::ranges::any_of(sites, is_held));
  for (const auto& site : sites) {
    if (!site || !site->script || site->observer.halted) continue;
    const Observer& observer = site->observer;
    Time& excused = excused_[site->id];
    Time& frozen = frozen_[site->id];
    if (site->has_frozen_rank()) excused = frozen = now;
    if (may_wait || is_held(site) || site->script->finished()) excused = now;
    require(now - std::max(excused, observer.contributed) <= conditions.deadline,
            "an island neither gets in nor fails");
    require(
        !observer.terminated || now - std::max(frozen, *observer.terminated) <= kTimeToHeedSigterm,
        "SIGTERM does not end a wait");
  }
}

}  // namespace zeroband::simulation
