// What the commands ask of a coordinator, and are told.
#pragma once

#include <optional>

#include "protocol/route.h"
#include "protocol/view.h"

namespace zeroband {

// Of the numbers that a script reports.
constexpr size_t kMaxNumbers = 32;
constexpr size_t kMaxNumberNameBytes = 256;

struct Number {
  std::string name;
  std::optional<double> value;  // None if it is not finite.
  uint64_t step = 0;            // Of the run, when it was reported.
  bool operator==(const Number&) const = default;
};
ZEROBAND_RECORD(Number, name, value, step)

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
  // These two are of its latest few rounds.
  double step_seconds = 0;
  double waiting_share = 0;
  std::vector<Number> numbers;
  std::vector<Speed> speeds;
  bool operator==(const Metrics&) const = default;
};
ZEROBAND_RECORD(Metrics, steps, bytes_sent, bytes_per_second, seconds_waiting, seconds_running,
                round_seconds, norm, bytes_received, bytes_fetched, fetched, step_seconds,
                waiting_share, numbers, speeds)

struct StatusRequest {
  std::string run;             // Empty for whichever run is there.
  std::optional<Order> order;  // To be taken before the answer.
  bool with_history = false;
};
ZEROBAND_RECORD(StatusRequest, run, order, with_history)

struct Point {
  double step = 0;
  double value = 0;
};
ZEROBAND_RECORD(Point, step, value)

// One number of one island, since the coordinator began.
struct Series {
  std::string island;
  std::string name;
  std::vector<Point> points;
};
ZEROBAND_RECORD(Series, island, name, points)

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
  std::optional<Policy> policy;  // Once there is a state.
  uint64_t shared_values = 0;
  uint64_t frozen_values = 0;
  // Of the latest pseudo-gradients: 1 if they were equal, and 0 if they were unrelated.
  std::optional<double> agreement;
  std::vector<Series> history;
  Orders orders;
  bool orders_known = false;  // To every island.
  std::string refusal;        // Why the request's order has not been taken.
};
ZEROBAND_RECORD(RunStatus, run, coordinator, protocol, state, waiting, settings, islands, events,
                policy, shared_values, frozen_values, agreement, history, orders, orders_known,
                refusal)

}  // namespace zeroband
