// What the core's threads post for the caller's threads to read.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "protocol/channel.h"

namespace zeroband {

// It is read several times a second, so it is small. The view is read only when it has changed.
struct Status {
  uint64_t views = 0;  // Posted so far.
  std::string waiting;
  std::string waiting_within_island;
  Reason failure;
  uint64_t bytes_sent = 0;
  double bytes_per_second = 0;
  uint64_t operations = 0;  // Begun so far.
  bool busy = false;
  double fraction = 0;     // Of the transfer in progress.
  Checksum checksum;       // The latest that all of the island's ranks have added to.
  uint64_t sigterms = 0;   // That this process has been sent.
  uint64_t adoptions = 0;  // Of the run's state.
};
ZEROBAND_RECORD(Status, views, waiting, waiting_within_island, failure, bytes_sent,
                bytes_per_second, operations, busy, fraction, checksum, sigterms, adoptions)

class StatusCell {
 public:
  template <class Change>
  void post(Change change) {
    const std::scoped_lock lock(mutex_);
    change(status_);
    changed_.notify_all();
  }

  void post_view(std::shared_ptr<const View> view) {
    post([&](Status& status) {
      view_.swap(view);
      ++status.views;
    });
  }

  void log(Event event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(std::move(event));
    if (events_.size() > kMaxEvents) events_.pop_front();
  }

  Status read() const {
    const std::scoped_lock lock(mutex_);
    return status_;
  }

  // Blank until the first one has come.
  std::shared_ptr<const View> view() const {
    const std::scoped_lock lock(mutex_);
    return view_;
  }

  std::vector<Event> take_events() {
    const std::scoped_lock lock(mutex_);
    std::vector<Event> events(events_.begin(), events_.end());
    events_.clear();
    return events;
  }

  void post_landing(Landing landing) {
    post([&](Status& /*status*/) { landing_ = landing; });
  }

  // Rank 0's answer to that question; yes after a failure, which the landing then reports.
  std::optional<bool> wait_for_landing(uint64_t question, Time timeout) const {
    std::unique_lock lock(mutex_);
    const auto known = [&] { return status_.failure || landing_.answered >= question; };
    if (!changed_.wait_for(lock, timeout, known)) return std::nullopt;
    return landing_.answered < question || landing_.lands_at == question;
  }

  // True once there is a view (of a started run, if asked for), or a failure.
  bool wait_for_view(bool started, Time timeout) const {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] {
      return status_.failure || (status_.views > 0 && (!started || view_->started));
    });
  }

 private:
  static constexpr size_t kMaxEvents = 256;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Status status_;
  Landing landing_;
  std::shared_ptr<const View> view_ = std::make_shared<View>();
  std::deque<Event> events_;
};

}  // namespace zeroband
