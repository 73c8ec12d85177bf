// The site's HTTP proxy, as HTTPS_PROXY and NO_PROXY describe it.
#pragma once

#include <string>
#include <vector>

namespace zeroband {

struct HttpProxy {
  std::string address;              // host:port; empty if there is no proxy.
  std::string authorization;        // The value of the Proxy-Authorization header, if any.
  std::vector<std::string> exempt;  // In lower case: "*", domains, host:port, or CIDR networks.

  // Loopback is never asked of it: there it would mean another machine.
  [[nodiscard]] bool serves(const std::string& target) const;
  [[nodiscard]] std::string name() const { return "the proxy at " + address + " (HTTPS_PROXY)"; }
  [[nodiscard]] std::string connect_request(const std::string& target) const;
};

// Why the head of a proxy's response refuses the tunnel; empty if it grants it.
std::string refusal_in(const std::string& head);

}  // namespace zeroband
