// Simulated time. It jumps from one task to the next, so idle time costs nothing.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "base/types.h"

namespace zeroband::simulation {

using namespace std::chrono_literals;

using Task = std::function<void()>;

// A dead process's tasks are dropped, and a frozen one's wait.
struct Process {
  bool alive = true;
  bool killed = false;  // Its kernel has closed its connections, which a power cut does not.
  Time frozen_until{};
};

class Clock {
 public:
  static constexpr Time kStart = 1h;

  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] bool frozen(const Process& process) const { return now_ < process.frozen_until; }
  Process& spawn() { return processes_.emplace_back(); }

  // Tasks that are due at one time run in the order in which they were given.
  void at(Time due, Process& process, Task task);
  void after(Time delay, Process& process, Task task) {
    at(now_ + delay, process, std::move(task));
  }
  // Runs the next task. If none is due before `limit`, goes there instead.
  void advance(Time limit);

 private:
  struct Entry {
    Time due;
    uint64_t serial;
    Process* process;
    size_t task;
    bool operator>(const Entry& other) const {
      return due != other.due ? due > other.due : serial > other.serial;
    }
  };

  Time now_ = kStart;
  uint64_t serial_ = 0;
  std::deque<Process> processes_;
  std::vector<Entry> heap_;
  std::vector<Task> tasks_;  // Apart from the heap, whose entries move often.
  std::vector<size_t> free_;
};

}  // namespace zeroband::simulation
