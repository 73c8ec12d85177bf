// An executor whose offloaded work runs on a few threads of its own.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "base/executor.h"

namespace zeroband {

class WorkerPool final : public Executor {
 public:
  // `post_to_owner` may be called from any thread. With no workers, the owner does the work.
  WorkerPool(size_t workers, std::function<void(Task)> post_to_owner);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  // Work that has not begun is dropped.
  ~WorkerPool() override;

  void post(Task task) override { post_to_owner_(std::move(task)); }
  // An exception from `work` is thrown on the owner's thread, in place of `done`.
  void offload(Task work, Task done) override;

 private:
  void serve();

  std::function<void(Task)> post_to_owner_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<Task, Task>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace zeroband
