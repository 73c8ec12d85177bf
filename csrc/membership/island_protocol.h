// One island's side of the protocol. It turns views and outcomes into directives for the island's
// ranks, and what the ranks achieve into reports.
//
// Operations are taken in order. The first is the pending one. If that is a running round and the
// second is a call, the call runs beside it as the concurrent call.
#pragma once

#include <deque>
#include <utility>

#include "protocol/channel.h"
#include "protocol/control.h"

namespace zeroband {

class IslandProtocol {
 public:
  IslandProtocol(Profile profile, int32_t index_wish);

  // From the island's ranks.
  void want_in() { report_.wants_in = true; }
  void claim_index(int32_t index);
  // Takes effect with the join that follows, so that the coordinator sees both at once.
  void offer(Offer offer, StateVersion state);
  void submit(Operation operation);
  // In place of submit(): the operation fails in its turn, and the run does not hear of it.
  void submit_failure(Reason error);
  void on_done(const Vote& vote);
  void on_failed(Id ballot);
  void on_fetched(uint64_t serial, bool kept_up, bool complete);
  void on_links(LinkHealth health) { links_ = std::move(health); }
  void on_metrics(Metrics metrics);
  void halt(const Reason& reason);
  // While it is withdrawn, joins and rounds end at once, and calls cover this island alone.
  void set_withdrawn(bool withdrawn);

  // From the coordinator.
  void on_view(View view);
  void on_outcome(const Outcome& outcome);
  void on_ping(const Ping& ping);
  void on_discard(const Discard& discard);
  void on_disconnected(const std::string& waiting);

  void log(Event event) { directives_.emplace_back(std::move(event)); }
  void tick(Time now);
  void on_pause() { blocked_since_.reset(); }

  Hello take_hello();
  std::vector<Directive> take_directives() { return std::exchange(directives_, {}); }
  [[nodiscard]] Report report() const;
  [[nodiscard]] bool needs_hello() const { return needs_hello_; }
  [[nodiscard]] bool halted() const { return halted_; }
  [[nodiscard]] bool has_operation() const { return report_.operation.has_value(); }
  [[nodiscard]] uint64_t operations_taken() const { return operations_taken_; }
  // The ranks' present try at the pending operation, or at the concurrent call, has this ballot.
  [[nodiscard]] bool is_running(Id ballot) const;
  [[nodiscard]] const std::optional<View>& view() const { return view_; }
  [[nodiscard]] const LinkHealth& links() const { return links_; }
  [[nodiscard]] const Profile& profile() const { return profile_; }

 private:
  struct OfferedState {
    Offer offer;
    StateVersion state;
  };
  struct Queued {
    Operation operation;
    std::optional<OfferedState> offered;
    Reason error;
  };

  void advance();
  void take_next_operation();
  void advance_operation();
  bool catch_up(const IslandView& own);
  void advance_withdrawn();
  void start(double scale, bool alone);
  void finish(Outcome outcome);
  void advance_concurrent_call();
  void finish_concurrent_call(const Outcome& outcome);
  void doubt_vote();
  void drop_tries();
  void forget_download();
  void remember(const Outcome& outcome);
  void notify(const Reason& waiting);
  void note_orders(const View& view);
  void note_state(const StateVersion& state);
  [[nodiscard]] uint64_t missed_end() const;
  [[nodiscard]] bool may_skip_round() const;
  [[nodiscard]] bool is_for_another_plan() const;
  [[nodiscard]] const IslandView* own_view() const;  // Null while it is not connected.

  Profile profile_;
  Report report_;  // It holds the pending operation, the concurrent call and the votes on them.
  std::deque<Queued> queue_;  // Behind the pending operation. The concurrent call is still here.
  std::optional<Offer> offer_;
  std::optional<OfferedState> next_offer_;
  Id layout_ = 0;
  std::optional<View> view_;
  std::shared_ptr<const std::vector<Layout>> view_layouts_;
  // Of the latest view that had a place for its own, and so are of the model that it offers.
  std::shared_ptr<const std::vector<Layout>> layouts_;
  uint64_t progress_ = 0;
  uint64_t operations_taken_ = 0;
  std::vector<Outcome> outcomes_;  // Its latest commits, oldest first.
  StateVersion ended_;  // The final model's state, if this island has seen the run at its end.
  LinkHealth links_;
  Orders orders_;              // Of all the coordinators that it has had.
  uint32_t missed_calls_ = 0;  // The others made them beside the last round. It makes them alone.
  bool connected_ = false;
  bool needs_hello_ = false;
  bool halted_ = false;
  bool withdrawn_ = false;

  // Of the pending operation.
  bool submitted_as_round_ = false;  // A join, too, is reported as a round once it is in one.
  // The run's later states have none of its steps, and the state that they began from is sound.
  bool may_keep_steps_ = false;
  Start running_;
  Id last_ballot_ = 0;
  Id call_ballot_ = 0;  // Of the try at the concurrent call.
  Fetch fetch_;
  std::vector<Id> fetch_layouts_;
  std::optional<Time> blocked_since_;
  Reason waiting_;
  Reason missing_state_;  // Of this wait. It outlasts the islands that showed it, and gave up.
  std::vector<Directive> directives_;
};

}  // namespace zeroband
