// Makes a rank reachable through relays, by keeping a connection parked at each.
#pragma once

#include <map>

#include "transport/handshake.h"

namespace zeroband {

class RelayListener {
 public:
  // `admit` gets the connections that come through.
  RelayListener(Loop& loop, const Network& network, Id island, uint32_t rank, Time timeout,
                Handshake::Done admit)
      : loop_(loop),
        network_(network),
        island_(island),
        rank_(rank),
        timeout_(timeout),
        admit_(std::move(admit)) {}

  // To be called often, with the relays at which to be found.
  void maintain(std::span<const std::string> relays);
  // A firewall that has dropped one connection may have dropped the parked ones too, which carry
  // nothing that would show it. This parks new ones, and a relay takes the newest first.
  void renew();

 private:
  struct Parked {
    std::shared_ptr<Handshake> handshake;
    std::optional<Time> replaced_at;
  };

  struct Parking {
    std::list<Parked> connections;
    Time next_try{};
    Time in_demand_until{};

    void renew();
  };

  [[nodiscard]] bool expired(const Parked& parked, bool wanted) const;
  void park(const std::string& relay, Parking& parking);

  Loop& loop_;
  const Network& network_;
  Id island_;
  uint32_t rank_;
  Time timeout_;
  Handshake::Done admit_;
  std::map<std::string, Parking> parkings_;
};

}  // namespace zeroband
