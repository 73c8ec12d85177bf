// The way that a connection takes between two islands.
#pragma once

#include <string>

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

// As an address, "via host:port" asks the relay there for a peer. For a control connection, that is
// the coordinator which the relay itself follows.
constexpr std::string_view kVia = "via ";

inline std::string via(const std::string& relay) { return std::string(kVia) + relay; }
inline bool is_relayed(const std::string& address) { return address.starts_with(kVia); }

}  // namespace zeroband
