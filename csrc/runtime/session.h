// One rank's connection to a run, for use from the caller's threads.
//
// Behind it are a control thread for membership and heartbeats, a data thread for transfers, and
// the stepper and workers for arithmetic. So neither long work nor the GIL can make an island look
// dead.
#pragma once

#include "runtime/access.h"
#include "runtime/call_session.h"
#include "runtime/data_plane.h"
#include "runtime/stepper.h"
#include "transport/blocking_stream.h"

namespace zeroband {

class Session final : public CallSession {
 public:
  Session(SessionConfig config, const Access& access);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() override;

  // Leaves the run. Pending and later operations fail.
  void close();

  void claim_index(int32_t index);
  void prepare_for_calls();
  // The state that the next join offers. If the run has another model, an `adaptable` island is
  // told so, and any other is refused.
  void attach(const std::shared_ptr<Mode>& mode, const StateVersion& version, bool adaptable);
  std::shared_ptr<Work> submit(Request request);
  // For a held request. The rest is as in Stepper::preview().
  void release(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode, ShardArrays given,
               ShardArrays out, uint64_t round);
  // As Stepper::step(). Nothing, too, once the session is closed.
  std::optional<Stepped> step(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
                              ShardArrays out, Time patience);
  void provide_snapshot(std::shared_ptr<Work> work, Buffer snapshot);
  void set_metrics(const Metrics& metrics);
  void add_to_checksum(Checksum part);
  // On rank 0. It appears in the status of every rank.
  void announce(Landing landing);
  // A connection from `zeroband export`, if one waits.
  std::optional<BlockingStream> take_export();

  StatusCell& status() { return status_; }
  [[nodiscard]] const SessionConfig& config() const { return config_; }

  [[nodiscard]] Id island() const override { return config_.profile.id; }
  [[nodiscard]] uint32_t rank() const override { return config_.rank; }
  [[nodiscard]] std::vector<IslandRanks> islands() const override;
  std::unique_ptr<PendingCall> begin_call(Call call) override;

 private:
  class Threads;
  template <class Task>
  bool with_threads(Task task);

  SessionConfig config_;
  StatusCell status_;
  int process_;
  std::mutex mutex_;
  std::unique_ptr<Threads> threads_;
};

}  // namespace zeroband
