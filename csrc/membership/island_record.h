// What a coordinator knows of one island.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "membership/outbox.h"
#include "membership/phase.h"
#include "membership/progress.h"

namespace zeroband {

using Layouts = std::map<Id, Layout>;

class IslandRecord {
 public:
  IslandRecord(ConnectionId over, Profile introduced, bool was_active);

  void set_offer(Offer offered, uint64_t serial);
  void set_report(Report report);
  void apply(const PhaseEvent& event);
  // Before set_report().
  void note_times(Time now, const Report& report);

  // The holders may go before the island can say that it has heard of this state.
  void on_view_sent(const StateVersion& state);
  // The coordinator acts on its own messages at once, before the island can answer. These three
  // make the report what the island's answer will be, and mark earlier reports as stale.
  void on_outcome_sent(const Outcome& outcome);
  void on_concurrent_outcome_sent(const Outcome& outcome);
  void on_discard_sent(const Discard& discard);
  [[nodiscard]] bool is_stale(const Report& report) const { return report.seen < must_see_; }

  [[nodiscard]] const Report& report() const { return report_; }
  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] const std::string& name() const { return profile.name; }
  [[nodiscard]] Time heartbeat_timeout() const { return Time(profile.heartbeat_timeout_ms); }
  [[nodiscard]] Time round_timeout() const { return Time(profile.round_timeout_ms); }
  [[nodiscard]] bool active() const { return is_active(phase_); }
  [[nodiscard]] bool pauses_run() const { return offer && offer->pause_for_joins; }
  [[nodiscard]] bool pending(OpKind kind) const {
    return report_.operation && report_.operation->kind == kind;
  }
  // It is in a round or a call, to which the other active islands must come in time.
  [[nodiscard]] bool waits_for_others() const {
    return active() && !is_newcomer(phase_) && report_.operation && !pending(OpKind::join);
  }
  // An operation would have to wait for it.
  [[nodiscard]] bool absent() const {
    return active() && (!report_.operation || is_entering(phase_));
  }
  // State is reaching it, and it needs more.
  [[nodiscard]] bool downloads(Time now) const {
    return view.behind && report_.operation && now - progress.fetched <= heartbeat_timeout() / 2;
  }
  // Both ends must say so: nobody hears from a frozen island, and that is no fault of their links.
  [[nodiscard]] bool cut_off_from(const IslandRecord& other) const;

  // From the island.
  ConnectionId connection;
  Profile profile;
  std::optional<Offer> offer;
  Id model = 0;
  Id layout = 0;
  uint64_t offered_at = 0;  // Orders offers: the earlier one defines a new run's model.

  // Decided by the coordinator.
  IslandView view;
  bool let_in = false;     // Told to train on the run's state, though it may not have said so yet.
  bool may_own = false;    // It had a link to every participant when shares were last assigned.
  bool paced = false;      // It was joining at the last commit, so the next may wait for it.
  bool caught_up = false;  // It had the whole state from before the last commit.
  bool left_out = false;   // Of the operation under way, which its link has held up.
  uint32_t missed_rounds = 0;  // For being late, since its steps were last in one.
  // Once it trains without having been in a round: whether it began well after the others.
  std::optional<bool> trails;
  // Set from when a round goes on without it until its steps are in one again, or this time.
  std::optional<Time> excused_until;
  int excuses = 0;         // Since then.
  double pace = 0;         // In its latest round.
  Time slow_path_until{};  // Until then it sums nothing, so that a slow path to it is not used.
  std::shared_ptr<const Layouts> download_layouts;  // The view keeps them while it downloads.
  Id export_order = 0;
  Time exports_until{};

  // Of the connection.
  std::vector<Peer> peers;  // Those that it expects to follow it here.
  Time heard{};
  Time pinged{};
  Time operation_since{};
  Time voted_at{};
  std::optional<std::pair<uint64_t, Time>> timed_ping;  // The serial of one, and when it was sent.
  std::deque<Time> round_trips;                         // The latest few.
  Progress progress;
  std::vector<Id> layouts_sent;
  bool has_view = false;

 private:
  Report report_;
  Phase phase_;
  uint64_t must_see_ = 0;
};

using Islands = std::vector<IslandRecord*>;

std::string names_of(const Islands& islands);

// Those of `others` that the island has no link to.
Islands unlinked_from(const IslandRecord& island, const Islands& others);

}  // namespace zeroband
