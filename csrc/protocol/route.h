// The way that a connection takes between two islands.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "base/record.h"
#include "base/types.h"

namespace zeroband {

// The default is a direct connection.
struct Route {
  Id island = 0;         // At the other end.
  std::string relay;     // Its address, as this end dials it.
  bool proxied = false;  // This end goes out through its HTTP proxy.
  bool operator==(const Route&) const = default;
};
ZEROBAND_RECORD(Route, island, relay, proxied)

// What an island has measured of its way to another. Either figure is 0 until it is known.
struct Speed {
  Id island = 0;
  double bytes_per_second = 0;
  double round_trip = 0;

  // For links that run side by side.
  Speed& operator+=(const Speed& other) {
    island = other.island;
    bytes_per_second += other.bytes_per_second;
    round_trip = std::max(round_trip, other.round_trip);
    return *this;
  }
  bool operator==(const Speed&) const = default;
};
ZEROBAND_RECORD(Speed, island, bytes_per_second, round_trip)

// A report has the speeds to this many other islands.
constexpr size_t kMaxSpeeds = 64;

inline std::vector<Speed> first_speeds(const std::map<Id, Speed>& by_island) {
  std::vector<Speed> speeds;
  for (const auto& [island, speed] : by_island) {
    if (speeds.size() < kMaxSpeeds) speeds.push_back(speed);
  }
  return speeds;
}

// As an address, "via host:port" asks the relay there for a peer. For a control connection, that is
// the coordinator which the relay itself follows.
constexpr std::string_view kVia = "via ";

inline std::string via(const std::string& relay) { return std::string(kVia) + relay; }
inline bool is_relayed(const std::string& address) { return address.starts_with(kVia); }

}  // namespace zeroband
