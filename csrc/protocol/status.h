// What `zeroband status` asks of a coordinator, and is told.
#pragma once

#include "protocol/route.h"
#include "protocol/view.h"

namespace zeroband {

struct Setting {
  std::string name;
  std::string value;
};
ZEROBAND_RECORD(Setting, name, value)

struct Metrics {
  uint64_t steps = 0;
  uint64_t bytes_sent = 0;
  double bytes_per_second = 0;
  double seconds_waiting = 0;
  double seconds_running = 0;
  double round_seconds = 0;
  double norm = 0;
  uint64_t bytes_received = 0;  // In all-reduces.
  uint64_t bytes_fetched = 0;   // In downloads.
  double fetched = 0;           // The part of its present download that has arrived.
  bool operator==(const Metrics&) const = default;
};
ZEROBAND_RECORD(Metrics, steps, bytes_sent, bytes_per_second, seconds_waiting, seconds_running,
                round_seconds, norm, bytes_received, bytes_fetched, fetched)

struct StatusRequest {
  std::string run;  // Empty for whichever run is there.
};
ZEROBAND_RECORD(StatusRequest, run)

struct IslandStatus {
  IslandView view;
  std::string activity;
  Metrics metrics;
  std::vector<Route> routes;  // Those that are not simply direct.
  std::vector<Id> unreachable;
};
ZEROBAND_RECORD(IslandStatus, view, activity, metrics, routes, unreachable)

struct PastEvent {
  double seconds_ago = 0;
  Event event;
};
ZEROBAND_RECORD(PastEvent, seconds_ago, event)

struct RunStatus {
  std::string run;
  std::string coordinator;
  uint16_t protocol = 0;
  StateVersion state;
  std::string waiting;
  std::vector<Setting> settings;
  std::vector<IslandStatus> islands;
  std::vector<PastEvent> events;
};
ZEROBAND_RECORD(RunStatus, run, coordinator, protocol, state, waiting, settings, islands, events)

}  // namespace zeroband
