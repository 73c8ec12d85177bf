// Tasks that use their owner's memory, and so must not outlive it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "base/executor.h"

namespace zeroband {

class TaskGroup {
 public:
  explicit TaskGroup(Executor& executor) : executor_(executor) {}
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;
  // Cancels what has not begun, and waits for what has.
  ~TaskGroup() {
    shared_->cancelled = true;
    const std::unique_lock lock(shared_->running);
  }

  // Runs `work`, which reads about `bytes`, and gives its result to `done` on the owner's thread.
  template <class Work, class Done>
  void run(size_t bytes, Work work, Done done) {
    auto result = std::make_shared<decltype(work())>();
    auto compute = [shared = shared_, result, work = std::move(work)] {
      const std::shared_lock lock(shared->running);
      if (!shared->cancelled) *result = work();
    };
    auto deliver = [shared = shared_, result, done = std::move(done)] {
      if (!shared->cancelled) done(std::move(*result));
    };
    if (bytes >= kLeastBytesToOffload) {
      return executor_.offload(std::move(compute), std::move(deliver));
    }
    executor_.post([compute = std::move(compute), deliver = std::move(deliver)] {
      compute();
      deliver();
    });
  }

 private:
  // Less work than this takes less time than waking a worker.
  static constexpr size_t kLeastBytesToOffload = size_t{32} * 1024;

  struct Shared {
    std::atomic<bool> cancelled = false;
    std::shared_mutex running;
  };

  Executor& executor_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace zeroband
