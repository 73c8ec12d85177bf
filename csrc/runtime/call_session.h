// All that the torch layer sees of a session. That layer is compiled on the user's machine, where
// only torch's headers and the standard library's can be counted on.
#pragma once

#include <vector>

#include "base/types.h"
#include "collective/call.h"

namespace zeroband {

struct IslandRanks {
  Id id = 0;
  std::string name;
  uint32_t ranks = 0;
};

struct CallOutcome {
  std::string error;                 // Empty if the call has committed.
  std::vector<IslandRanks> islands;  // That took part, longest-serving first.
};

class PendingCall {
 public:
  virtual ~PendingCall() = default;
  virtual CallOutcome wait() = 0;
};

class CallSession {
 public:
  virtual ~CallSession() = default;

  [[nodiscard]] virtual Id island() const = 0;
  [[nodiscard]] virtual uint32_t rank() const = 0;
  // This one and the active ones, longest-serving first.
  [[nodiscard]] virtual std::vector<IslandRanks> islands() const = 0;
  virtual std::unique_ptr<PendingCall> begin_call(Call call) = 0;
};

}  // namespace zeroband
