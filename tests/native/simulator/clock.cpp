#include "clock.h"

#include <algorithm>
#include <utility>

namespace zeroband::simulation {

void Clock::at(Time due, Process& process, Task task) {
  if (free_.empty()) {
    free_.push_back(tasks_.size());
    tasks_.emplace_back();
  }
  tasks_[free_.back()] = std::move(task);
  heap_.push_back({std::max(due, now_), ++serial_, &process, free_.back()});
  free_.pop_back();
  std::push_heap(heap_.begin(), heap_.end(), std::greater());  // NOLINT(modernize-use-ranges)
}

void Clock::advance(Time limit) {
  if (heap_.empty() || heap_.front().due >= limit) {
    now_ = limit;
    return;
  }
  std::pop_heap(heap_.begin(), heap_.end(), std::greater());  // NOLINT(modernize-use-ranges)
  Entry& entry = heap_.back();
  now_ = entry.due;
  const Process& process = *entry.process;
  if (process.alive && frozen(process)) {
    entry.due = process.frozen_until;
    std::push_heap(heap_.begin(), heap_.end(), std::greater());  // NOLINT(modernize-use-ranges)
    return;
  }
  const Task task = std::exchange(tasks_[entry.task], nullptr);
  free_.push_back(entry.task);
  heap_.pop_back();
  if (process.alive) task();
}

}  // namespace zeroband::simulation
