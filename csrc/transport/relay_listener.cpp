#include "transport/relay_listener.h"

#include <algorithm>

namespace zeroband {
namespace {

// A firewall forgets a connection that carries nothing.
constexpr std::chrono::seconds kParkingLife{20};
constexpr Time kParkingRetry{500};
// A link opens many connections at once, and each takes a parked one.
constexpr ptrdiff_t kParkedInDemand = 8;
constexpr std::chrono::seconds kDemandLasts{2};
// The relay may be splicing it just now.
constexpr std::chrono::seconds kReplacedLasts{2};

}  // namespace

void RelayListener::maintain(std::span<const std::string> relays) {
  const Time now = clock_now();
  for (const std::string& relay : relays) parkings_[relay];
  for (auto& [relay, parking] : parkings_) {
    const bool wanted = std::ranges::find(relays, relay) != relays.end();
    parking.connections.remove_if([&](const Parked& each) { return expired(each, wanted); });
    if (!wanted || now < parking.next_try) continue;
    auto parked = std::ranges::count_if(parking.connections, [](const Parked& each) {
      return !each.handshake->has_passed_relay() && !each.replaced_at;
    });
    for (; parked < (now < parking.in_demand_until ? kParkedInDemand : 1); ++parked) {
      park(relay, parking);
    }
  }
  std::erase_if(parkings_, [&](const auto& entry) {
    return entry.second.connections.empty() && now >= entry.second.next_try;
  });
}

bool RelayListener::expired(const Parked& parked, bool wanted) const {
  const Time now = clock_now();
  const Handshake& handshake = *parked.handshake;
  if (handshake.has_passed_relay()) return now - handshake.since() > timeout_;
  const Time life = handshake.waits_at_relay() ? Time(kParkingLife) : timeout_;
  return !wanted || now - handshake.since() > life ||
         now - parked.replaced_at.value_or(now) > kReplacedLasts;
}

void RelayListener::renew() {
  for (auto& [relay, parking] : parkings_) parking.renew();
}

// Young ones are kept, so that a burst of losses does not bring a burst of handshakes.
void RelayListener::Parking::renew() {
  const Time now = clock_now();
  for (auto& [handshake, replaced_at] : connections) {
    if (!replaced_at && handshake->waits_at_relay() && now - handshake->since() > kParkingRetry) {
      replaced_at = now;
    }
  }
}

void RelayListener::park(const std::string& relay, Parking& parking) {
  const auto place = parking.connections.emplace(parking.connections.end());
  const auto done = [this, &parking, place, began = clock_now()](Opened opened) {
    parking.connections.erase(place);
    if (!opened.stream) {
      parking.next_try = std::max(parking.next_try, began + kParkingRetry);
      return parking.renew();
    }
    parking.in_demand_until = clock_now() + kDemandLasts;
    admit_(std::move(opened));
  };
  place->handshake = Handshake::park(loop_, network_, relay, island_, rank_, done);
}

}  // namespace zeroband
