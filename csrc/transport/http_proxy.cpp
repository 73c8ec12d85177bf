#include "transport/http_proxy.h"

#include <algorithm>
#include <boost/asio/ip/address.hpp>
#include <boost/asio/ip/network_v4.hpp>
#include <boost/asio/ip/network_v6.hpp>
#include <cctype>

#include "transport/loop.h"

namespace zeroband {
namespace {

namespace ip = boost::asio::ip;

bool is_in_network(const ip::address& address, const std::string& cidr) {
  boost::system::error_code malformed;
  if (address.is_v4()) {
    const ip::network_v4 network = ip::make_network_v4(cidr, malformed);
    return !malformed && ip::network_v4(address.to_v4(), network.prefix_length()).canonical() ==
                             network.canonical();
  }
  const ip::network_v6 network = ip::make_network_v6(cidr, malformed);
  return !malformed && ip::network_v6(address.to_v6(), network.prefix_length()).canonical() ==
                           network.canonical();
}

}  // namespace

bool HttpProxy::serves(const std::string& target) const {
  // Peers name targets, and must not add lines to the request.
  const auto visible = [](unsigned char letter) { return std::isgraph(letter) != 0; };
  if (address.empty() || !std::ranges::all_of(target, visible)) return false;
  std::string lower = target;
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  if (const size_t dot = lower.rfind(".:"); dot != std::string::npos) lower.erase(dot, 1);
  const std::string host = split_address(lower).first;
  boost::system::error_code is_name;
  const ip::address number = ip::make_address(host, is_name);
  if (is_name ? host == "localhost" : number.is_loopback()) return false;
  return std::ranges::none_of(exempt, [&](const std::string& entry) {
    return entry == "*" || entry == host || entry == lower ||
           (is_name ? host.ends_with("." + entry) || lower.ends_with("." + entry)
                    : is_in_network(number, entry));
  });
}

std::string HttpProxy::connect_request(const std::string& target) const {
  const std::string credentials =
      authorization.empty() ? "" : "Proxy-Authorization: " + authorization + "\r\n";
  return "CONNECT " + target + " HTTP/1.1\r\nHost: " + target + "\r\n" + credentials + "\r\n";
}

std::string refusal_in(const std::string& head) {
  const std::string line = head.substr(0, head.find('\r'));
  const size_t space = line.find(' ');
  if (!line.starts_with("HTTP/") || space == std::string::npos) return "it does not speak HTTP";
  std::string status = line.substr(space + 1, 80);
  // The text goes into messages, which must be valid UTF-8.
  std::erase_if(status, [](unsigned char letter) { return letter < ' ' || letter > '~'; });
  return status.starts_with('2') ? "" : "it answers " + status;
}

}  // namespace zeroband
