// Reads the directives that one island's ranks are given, checks them, and tells the reference.
#pragma once

#include <deque>

#include "environment.h"
#include "protocol/channel.h"

namespace zeroband::simulation {

// An operation that the script has submitted.
struct Submission {
  OpKind kind = OpKind::join;
  Part part;
  Time at{};
  Id adopted = 0;  // The state that the island has taken in the course of it, if any.
};

class Observer {
 public:
  Observer(Environment& environment, size_t slot, Id island)
      : contributed(environment.now()), environment_(environment), slot_(slot), island_(island) {}

  void on_offer(const StateVersion& offered, const Model& model);
  void on_submit(std::shared_ptr<Submission> submission) {
    queue_.push_back(std::move(submission));
  }
  void on_directive(const Directive& directive);
  void on_halt(const Reason& reason);

  [[nodiscard]] bool busy() const { return !queue_.empty(); }
  [[nodiscard]] bool fetching() const { return fetch_target_ != 0; }

  StateVersion state;  // That the data planes hold. The script may not have applied it yet.
  int32_t index = -1;
  bool in_view = false;
  bool started = false;
  bool joined = false;
  Reason halted;
  Reason blocked;                  // In the latest view.
  std::optional<Time> terminated;  // When it was sent SIGTERM.
  Time contributed;                // When its steps last went into a commit.
  uint64_t contributions = 0;
  std::vector<Time> waits;  // How long each of its rounds took.
  std::multimap<EventKind, std::string> events;
  uint64_t adoptions = 0;
  uint64_t full_commits = 0;  // Running, with every island in them.
  uint64_t concurrent_calls = 0;
  Id last_ballot = 0;

 private:
  struct Try {
    Id ballot = 0;
    std::vector<Id> islands;  // Sorted.
  };

  void on_view(const View& view);
  void on_event(const Event& event);
  void on_start(const Start& start);
  void on_adopt(const StateVersion& adopted);
  void on_finish(const Finish& finish);
  void check_commit(const Outcome& outcome, const Try& tried, bool is_call);

  Environment& environment_;
  size_t slot_;
  Id island_;
  Id model_ = 0;
  size_t parameters_ = 0;
  uint64_t most_work_heard_ = 0;
  bool founder_ = false;
  std::deque<std::shared_ptr<Submission>> queue_;
  std::vector<std::pair<int32_t, Id>> participants_;  // In the latest view, by index.
  std::array<Try, 2> tries_;  // At the pending operation, and at the concurrent call.
  Id fetch_target_ = 0;
};

}  // namespace zeroband::simulation
