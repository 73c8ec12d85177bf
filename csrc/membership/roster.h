// A coordinator's islands, and what it has decided for the run as a whole.
//
// Nothing here has to outlive the coordinator. Its successor rebuilds what safety needs from hellos
// and reports, and forgets only such things as who was late and whose update was clipped.
#pragma once

#include <functional>
#include <list>

#include "diloco/tuned_plan.h"
#include "membership/island_record.h"
#include "membership/settings.h"

namespace zeroband {

struct Roster {
  // An operation to which all participants have come.
  struct Transfer {
    std::vector<Id> participants;
    Time since{};
    std::string suspect;  // In words, the links that hold it up.
    Time suspect_since{};
    std::optional<Time> voted_since;
  };

  std::list<IslandRecord> islands;  // In order of arrival.
  StateVersion state;               // Its id is 0 until one has been chosen.
  RunTerms terms;                   // Of the offer that the state came with.
  bool started = false;
  bool redo = false;  // The operation under way needs a new attempt.
  int32_t next_index = 0;
  std::vector<Event> events;          // Since the last view.
  std::optional<Time> missing_since;  // A trained state,
  bool loss_logged = false;           // and the log has said so.

  Samples samples;  // The tuner's.

  std::optional<double> agreement;  // In the latest round in which two islands had steps.

  // For steering.h.
  Orders orders;
  Time stop_until{};    // Unless its command repeats it, a stop is withdrawn then.
  Id own_eviction = 0;  // An order taken here, against the coordinator's own island.

  // For deadlines.h.
  Time state_since{};
  Time attempt_since{};
  std::optional<Transfer> transfer;
  Time last_transfer{};  // How long that of the last round took.
  // Islands whose links have stalled the run, by name, and until when that is remembered.
  std::map<std::string, Time> too_slow;

  void log(EventKind kind, std::string text) { events.push_back(event_of(kind, std::move(text))); }

  // It offers the model of the run's state, on the run's terms.
  [[nodiscard]] bool matches(const IslandRecord& island) const;
  // It has the run's state, as its own or as a complete download, or there is no state to have.
  [[nodiscard]] bool holds(const IslandRecord& island) const;
  // It offers the next revision, and waits for the holders of the present state to do so too.
  [[nodiscard]] bool ahead(const IslandRecord& island) const;
  // That of an island which holds the state; null if there is none.
  [[nodiscard]] const Offer* offer() const;
  // The latest `zeroband set`, which the state may not follow yet; null if there is none.
  [[nodiscard]] const Order* amending() const;
  // Those that it overrules, and in which islands may therefore differ.
  [[nodiscard]] std::span<const Setting> amended_settings() const;
  [[nodiscard]] uint32_t min_islands() const;
  // The newest protocol version that every island speaks.
  [[nodiscard]] uint16_t protocol() const;

  template <class Predicate>
  [[nodiscard]] bool any(Predicate chosen) const {
    return std::ranges::any_of(islands, chosen);
  }
  template <class Predicate>
  Islands select(Predicate chosen) {
    Islands found;
    for (IslandRecord& island : islands) {
      if (std::invoke(chosen, island)) found.push_back(&island);
    }
    return found;
  }
  Islands all();
  Islands participants();  // In the next operation, longest-serving first.
  IslandRecord* find(ConnectionId connection);
};

}  // namespace zeroband
