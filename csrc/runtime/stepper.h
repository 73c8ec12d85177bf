// The thread on which a rank takes in committed updates, so that the training thread need not.
//
// A round that the script overlaps is taken in twice. At the commit a preview works out the change
// to the weights. The state itself moves only once the script has taken that change, because until
// then a checkpoint has the round in flight.
#pragma once

#include <future>

#include "base/worker_pool.h"
#include "runtime/work.h"

namespace zeroband {

// The mode's seals after an outer step. Nothing if a sharer has died or hung in its part.
using Stepped = std::shared_future<std::optional<std::vector<Id>>>;

class Stepper {
 public:
  struct Config {
    Executor* workers;                             // Null if there are none.
    Time longest_step;                             // Of another sharer.
    std::function<void(Checksum)> report;          // This rank's part of each new state's checksum.
    std::function<void(const std::string&)> fail;  // Ends the session.
  };

  explicit Stepper(Config config);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper();

  // Calls `start` once the state is at rest, and previews the round when it commits. Then it shows
  // `round` as Mark::previewed.
  void preview(std::function<void()> start, std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
               ShardArrays given, ShardArrays out, uint64_t round);
  // Begins the outer step for a finished operation, if it has an update. Nothing if the other
  // sharers have not come within `patience`, in which case nothing has changed.
  std::optional<Stepped> step(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
                              ShardArrays out, Time patience);

 private:
  bool apply(Mode& mode, const Update& update, const ShardArrays& out) const;

  Config config_;
  std::exception_ptr failure_;  // Of a preview, for the step after it.
  WorkerPool thread_;
};

}  // namespace zeroband
