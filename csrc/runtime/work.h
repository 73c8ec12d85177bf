// The handle on which a caller's thread waits for an operation.
#pragma once

#include <condition_variable>
#include <utility>

#include "diloco/round_runner.h"

namespace zeroband {

struct Result {
  Outcome outcome;                  // If its error is set, nothing else is.
  std::vector<IslandView> islands;  // At the end of a join; the same on every rank.
  RoundOutput round;
};

class Work {
 public:
  enum class Status : uint8_t { pending, needs_snapshot, done };

  // Reports a need for a snapshot once.
  Status wait_for(Time timeout) {
    std::unique_lock lock(mutex_);
    if (timeout > Time(0)) {
      changed_.wait_for(lock, timeout, [this] { return status_ != Status::pending; });
    }
    return status_ == Status::done ? status_ : std::exchange(status_, Status::pending);
  }
  // Leaves a need for a snapshot to the other waiter.
  void wait_until_done() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return status_ == Status::done; });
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
