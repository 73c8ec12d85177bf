// The addresses at which the run may have another coordinator, and when to probe each.
#pragma once

#include <map>

#include "membership/outbox.h"

namespace zeroband {

class AddressBook {
 public:
  struct OpenProbe {
    std::string address;
    ConnectionId connection;
  };

  // Seeds are the addresses that the user gave. They are never forgotten.
  AddressBook(std::string own_address, const std::vector<std::string>& seeds);

  // An urgent address is probed without the usual wait.
  void learn(Time now, const std::string& address, bool urgent);
  void forget_long_dead(Time now);
  // Makes every address due, for a coordinator that has just started.
  void restart();

  // The addresses whose turn has come. Their next turn is counted from now.
  std::vector<std::string> take_due(Time now, bool eager);
  void begin_probe(const std::string& address, ConnectionId connection);
  // The address that was being probed over this connection, if any.
  std::optional<std::string> end_probe(ConnectionId connection);
  std::vector<OpenProbe> end_probes_begun_before(Time deadline);

  // A rival is a lower-ranked coordinator. This forgets one, and returns since when it was there.
  std::optional<Time> on_answer(const std::string& address);
  void note_rival(const std::string& address, Time since);
  // The island there follows a coordinator. Returns since when it has said so.
  Time note_follower(Time now, const std::string& address);
  void on_no_answer(Time now, const std::string& address, ConnectionError error);

  [[nodiscard]] bool is_seed(const std::string& address) const;
  [[nodiscard]] size_t rejected_seeds() const;
  // It is known, and has not been found dead.
  [[nodiscard]] bool may_be_alive(const std::string& address) const;
  [[nodiscard]] std::vector<std::string> worth_sharing() const;

 private:
  static constexpr Time kNever = Time::min() / 2;

  struct Entry {
    bool seed = false;
    bool urgent = false;
    bool rejected = false;
    Time learned{};
    Time probed = kNever;
    ConnectionId connection = 0;  // Of the probe that is open.
    std::optional<Time> dead_since;
    std::optional<Time> rival_since;
    std::optional<Time> follower_since;
  };

  std::string own_address_;
  std::map<std::string, Entry> entries_;
};

}  // namespace zeroband
