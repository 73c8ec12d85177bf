// Passes calls to the session, and concludes their works in order on a thread of its own: a
// future's callbacks may run Python, which the session's threads must never wait for.
#pragma once

#include <unistd.h>

#include <deque>
#include <future>
#include <list>
#include <thread>

#include "torch/call_work.h"

namespace zeroband {

class Caller {
 public:
  explicit Caller(std::shared_ptr<CallSession> session) : session_(std::move(session)) {
    number(session_->islands());
    queue_->thread = std::thread([this] { conclude_all(); });
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {
    close();
    // A forked child would wait for threads that it does not have.
    if (getpid() != process_) std::ignore = queue_.release();
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void submit(Call call, c10::intrusive_ptr<CallWork> work) {
    const std::scoped_lock lock(queue_->mutex);
    if (queue_->closed) C10_THROW_ERROR(DistBackendError, "zeroband: this island has left the run");
    queue_->pending.emplace_back(session_->begin_call(std::move(call)), std::move(work));
    queue_->changed.notify_one();
  }

  // Call it without the GIL, once the session has been closed.
  void close() {
    if (getpid() != process_ || !queue_->thread.joinable()) return;
    {
      const std::scoped_lock lock(queue_->mutex);
      queue_->closed = true;
    }
    queue_->changed.notify_one();
    queue_->thread.join();
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::pair<std::unique_ptr<PendingCall>, c10::intrusive_ptr<CallWork>>> pending;
    bool closed = false;
    std::thread thread;
  };

  // Ranks are numbered island by island, longest-serving first.
  void number(const std::vector<IslandRanks>& islands) {
    int total = 0;
    for (const IslandRanks& each : islands) {
      if (each.id == session_->island()) {
        rank_ = total + static_cast<int>(session_->rank());
      }
      total += static_cast<int>(each.ranks);
    }
    if (total > 0) size_ = total;
  }

  void conclude_all() {
    std::list<std::future<void>> callbacks;
    while (true) {
      std::unique_lock lock(queue_->mutex);
      queue_->changed.wait(lock, [this] { return queue_->closed || !queue_->pending.empty(); });
      if (queue_->pending.empty()) return;
      auto [call, work] = std::move(queue_->pending.front());
      queue_->pending.pop_front();
      lock.unlock();
      const CallOutcome outcome = call->wait();
      number(outcome.islands);
      if (!work->conclude(outcome)) continue;
      // A callback may wait for a later call, so a slow one is left to run on.
      callbacks.push_back(std::async(std::launch::async, [due = std::move(work)]() mutable {
        std::exchange(due, {})->complete_future();
      }));
      callbacks.back().wait_for(kCallbackPatience);
      callbacks.remove_if(
          [](const auto& each) { return each.wait_for(Time(0)) == std::future_status::ready; });
    }
  }

  static constexpr Time kCallbackPatience{10};

  std::shared_ptr<CallSession> session_;
  int process_ = getpid();
  std::atomic<int> rank_ = 0;
  std::atomic<int> size_ = 1;
  std::unique_ptr<Queue> queue_ = std::make_unique<Queue>();
};

}  // namespace zeroband
