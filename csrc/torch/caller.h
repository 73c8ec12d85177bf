// Passes calls to the island, and concludes their works in order on a thread of its own: a
// future's callbacks may run Python, which the island's loops must never wait for.
#pragma once

#include <unistd.h>

#include <thread>

#include "run/island.h"
#include "torch/call_work.h"

namespace zeroband {

class Caller {
 public:
  explicit Caller(std::shared_ptr<Island> island) : island_(std::move(island)) {
    std::vector<Contributor> present;
    for (const Place& place : island_->board().read().view.value_or(View()).places) {
      if (place.role == Role::active || place.id == island_->config().profile.id) {
        present.push_back({place.id, place.name, static_cast<uint32_t>(place.addresses.size())});
      }
    }
    number(present);
    thread_ = std::thread([this] { conclude_all(); });
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() { close(); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void submit(Call call, c10::intrusive_ptr<CallWork> work) {
    const std::scoped_lock lock(mutex_);
    if (closed_) C10_THROW_ERROR(DistBackendError, "zeroband: this island has left the run");
    pending_.emplace_back(island_->call(std::move(call)), std::move(work));
    changed_.notify_one();
  }

  // Call it without the GIL, once the island has been closed.
  void close() {
    if (!thread_.joinable()) return;
    if (getpid() != process_) return thread_.detach();
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

 private:
  // Ranks are numbered island by island, longest-serving first.
  void number(const std::vector<Contributor>& islands) {
    int total = 0;
    for (const Contributor& each : islands) {
      if (each.id == island_->config().profile.id) {
        rank_ = total + static_cast<int>(island_->config().rank);
      }
      total += static_cast<int>(each.ranks);
    }
    if (total > 0) size_ = total;
  }

  void conclude_all() {
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closed_ || !pending_.empty(); });
      if (pending_.empty()) return;
      const auto [ticket, work] = std::move(pending_.front());
      pending_.pop_front();
      lock.unlock();
      while (ticket->wait_for(std::chrono::hours(1)) != Ticket::Status::done) {
      }
      number(ticket->result().outcome.contributors);
      work->conclude(ticket->result().outcome);
    }
  }

  std::shared_ptr<Island> island_;
  int process_ = getpid();
  std::atomic<int> rank_ = 0;
  std::atomic<int> size_ = 1;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::shared_ptr<Ticket>, c10::intrusive_ptr<CallWork>>> pending_;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace zeroband
