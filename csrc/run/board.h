// What the loops post for the caller's threads to read.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "membership/messages.h"

namespace zeroband {

struct Bulletin {
  std::optional<View> view;
  std::string waiting;
  std::string waiting_within_island;
  std::string failure;
  uint64_t bytes_sent = 0;
  double bytes_per_second = 0;
  uint64_t operations = 0;  // Begun so far.
  bool busy = false;
  double fraction = 0;  // Of the transfer in progress.
};

class Board {
 public:
  template <class Change>
  void post(Change change) {
    const std::scoped_lock lock(mutex_);
    change(bulletin_);
    changed_.notify_all();
  }

  void log(const std::string& event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(event);
    if (events_.size() > kMaxEvents) events_.pop_front();
  }

  Bulletin read() const {
    const std::scoped_lock lock(mutex_);
    return bulletin_;
  }

  std::vector<std::string> take_events() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> events(events_.begin(), events_.end());
    events_.clear();
    return events;
  }

  // True once there is a view (of a started run, if asked for), or a failure.
  bool wait_for_view(bool started, Time timeout) const {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] {
      return !bulletin_.failure.empty() ||
             (bulletin_.view && (!started || bulletin_.view->started));
    });
  }

 private:
  static constexpr size_t kMaxEvents = 256;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Bulletin bulletin_;
  std::deque<std::string> events_;
};

}  // namespace zeroband
