// One rank's part in the calls on the global group.
#pragma once

#include "collective/call_reduction.h"
#include "collective/reducer.h"

namespace zeroband {

class CallRunner {
 public:
  CallRunner(RankContext context, uint32_t ranks)
      : reducer_(context, Purpose::call),
        executor_(context.executor),
        pool_(context.pool),
        ranks_(ranks) {}

  void start(const Start& start, const View& view, const Call& call,
             std::function<void(Done)> on_done);
  // Writes the result over the call's data if it has committed. Returns why it has not, or nothing.
  Reason finish(const Outcome& outcome, const Call& call);
  void drop();

  Reducer& reducer() { return reducer_; }

 private:
  Reducer reducer_;
  Executor& executor_;
  BufferPool& pool_;
  uint32_t ranks_;
  std::shared_ptr<const CallReduction> reduction_;
};

}  // namespace zeroband
