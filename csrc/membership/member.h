// One island's side of the protocol. It turns views and outcomes into directives for the
// island's ranks, and what the ranks achieve into reports.
#pragma once

#include <utility>

#include "membership/messages.h"

namespace zeroband {

// Run the pending operation under this ballot, dropping any earlier try.
struct Start {
  Id ballot = 0;
  uint64_t attempt = 0;
  uint64_t sequence = 0;
  uint64_t weight = 0;
  double scale = 1;
  bool alone = false;  // A call that the rest of the run has left behind covers this island only.
};

// Bring the downloaded state to `target`, dropping any try at the operation.
struct Fetch {
  uint64_t serial = 0;
  Id target = 0;
  uint64_t round = 0;
  Id base = 0;  // The island's own state, if it can be trusted as a starting point.
};

struct Adopt {
  Lineage state;
};

// The pending operation is over. Without a ballot in the outcome, nothing was exchanged.
struct Finish {
  Outcome outcome;
};

// The island is out of the run for good.
struct Halt {
  std::string reason;
};

inline std::string gave_up_on(const std::string& awaited) {
  return "gave up after ZEROBAND_ROUND_TIMEOUT of waiting for " + awaited;
}

// Whom the island waits for.
struct Notice {
  std::string waiting;
  bool within_island = false;
};

using Directive = std::variant<View, Start, Fetch, Adopt, Finish, Halt, Notice>;

struct LinkHealth {
  std::vector<Id> unreachable;
  bool settled = false;  // Each link is either up or given up on.
  bool accepts = false;
  bool operator==(const LinkHealth&) const = default;
};

class Member {
 public:
  Member(Profile profile, int32_t index_wish);

  // From the island's ranks.
  void want_in() { report_.wants_in = true; }
  void claim_index(int32_t index);
  // Takes effect with the join that follows, so that the coordinator sees both at once.
  void offer(Offer offer, Lineage state);
  void submit(Operation operation);
  void on_done(const Vote& vote);
  void on_failed(Id ballot);
  void on_fetched(uint64_t serial, bool warm, bool complete);
  void on_links(LinkHealth health);
  void on_figures(Figures figures);
  void halt(const std::string& reason);

  // From the coordinator.
  void on_view(View view);
  void on_outcome(const Outcome& outcome);
  void on_ping(const Ping& ping);
  void on_discard(const Discard& discard);
  void on_disconnected(const std::string& waiting);

  void tick(Time now);
  void on_pause() { blocked_since_.reset(); }

  Hello hello();
  [[nodiscard]] Report report() const;
  [[nodiscard]] bool needs_hello() const { return needs_hello_; }
  [[nodiscard]] bool halted() const { return halted_; }
  [[nodiscard]] const std::optional<View>& view() const { return view_; }
  [[nodiscard]] const Profile& profile() const { return profile_; }
  std::vector<Directive> take_directives() { return std::exchange(directives_, {}); }

 private:
  void advance();
  bool catch_up(const Place& place);
  void start(const Place& place, bool alone);
  void finish(Outcome outcome);
  void notify(const std::string& waiting);
  void witness(const Lineage& state);
  [[nodiscard]] uint64_t missed_end() const;
  [[nodiscard]] const Place* place() const;

  Profile profile_;
  Report report_;
  std::optional<Offer> offer_;
  std::optional<std::pair<Offer, Lineage>> next_offer_;
  Id layout_ = 0;
  std::optional<View> view_;
  std::optional<Outcome> last_outcome_;
  Lineage ended_;  // The final model's state, if this island has seen the run at its end.
  LinkHealth links_;
  bool connected_ = false;
  bool needs_hello_ = false;
  bool halted_ = false;

  Start running_;
  Id last_ballot_ = 0;
  Fetch fetch_;
  bool adopted_ = false;
  std::optional<Time> blocked_since_;
  std::string waiting_;
  std::vector<Directive> directives_;
};

}  // namespace zeroband
