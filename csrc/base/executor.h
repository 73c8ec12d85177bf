// Where an algorithm's tasks run. Its state belongs to one thread, the owner; only pure arithmetic
// goes elsewhere. The simulator implements this with a queue that it runs in any order.
#pragma once

#include <functional>

namespace zeroband {

class Executor {
 public:
  using Task = std::function<void()>;

  virtual ~Executor() = default;
  // Runs the task later, on the owner's thread.
  virtual void post(Task task) = 0;
  // Runs `work` on any thread, and then `done` on the owner's.
  virtual void offload(Task work, Task done) = 0;
};

}  // namespace zeroband
