// The handle on which a caller's thread waits for an operation.
#pragma once

#include <condition_variable>

#include "run/outer_state.h"

namespace zeroband {

struct Result {
  Outcome outcome;            // If its error is set, nothing else is.
  std::vector<Place> places;  // At the end of a join; the same on every rank.
  std::optional<Update> update;
  // The group's state, where the island had fallen behind: outer state, or else a snapshot.
  std::shared_ptr<OuterState> adopted;
  std::optional<Buffer> snapshot;
};

class Ticket {
 public:
  enum class Status : uint8_t { pending, needs_snapshot, done };

  Status wait_for(Time timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [this] { return status_ != Status::pending; });
    return status_ == Status::done ? status_ : std::exchange(status_, Status::pending);
  }
  // Only once it is done.
  Result& result() { return result_; }

  void ask_for_snapshot() {
    const std::scoped_lock lock(mutex_);
    status_ = Status::needs_snapshot;
    changed_.notify_all();
  }
  void complete(Result result) {
    const std::scoped_lock lock(mutex_);
    result_ = std::move(result);
    status_ = Status::done;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Status status_ = Status::pending;
  Result result_;
};

}  // namespace zeroband
