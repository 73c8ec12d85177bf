// A rank's data side. It queues the caller's operations, and runs them as rank 0 directs: the first
// in the queue, and beside a round also the call behind it.
//
// It has no socket, thread or clock of its own, so the simulator runs it as it is.
#pragma once

#include "collective/call_runner.h"
#include "runtime/link_monitor.h"
#include "runtime/session_config.h"
#include "runtime/status_cell.h"
#include "runtime/work.h"

namespace zeroband {

struct Request {
  Operation operation;
  std::shared_ptr<Work> work = std::make_shared<Work>();
  Call call;          // For a call.
  RoundInput input;   // For a round.
  bool held = false;  // It has its place in the queue, but its input is not ready.
  bool told = false;  // To rank 0.
};

Request request_for(Call call);

class DataPlane {
 public:
  // How often tick() is to be called.
  static constexpr Time kTick{25};

  // `tell_rank_zero` must not call back into this object.
  DataPlane(SessionConfig config, Transport& transport, Executor& executor, StatusCell& status,
            std::function<void(RankMessage)> tell_rank_zero);
  DataPlane(const DataPlane&) = delete;
  DataPlane& operator=(const DataPlane&) = delete;

  void prepare_for_calls();
  void attach(std::shared_ptr<Mode> mode, StateVersion version);
  void submit(Request request);
  void release(const std::shared_ptr<Work>& work);
  void provide_snapshot(const std::shared_ptr<Work>& work, const Buffer& snapshot);
  void set_metrics(const Metrics& metrics) { monitor_.set_metrics(metrics); }
  // Once every rank has given its part for one state, the sum appears in the status of each.
  void add_to_checksum(const Checksum& part) { tell_rank_zero_(part); }
  void announce(const Landing& landing) { tell_rank_zero_(landing); }

  // An exception from either of these, or from the executor's tasks, must halt the island.
  void on_directive(Directive directive);
  void tick(Time now);

  [[nodiscard]] bool halted() const { return static_cast<bool>(failure_); }

 private:
  void on_view(View view);
  void update_links();
  void start(const Start& start);
  void finish(const Finish& finish);
  void halt(const Reason& reason);
  void post_queue();
  void tell_operations();

  Reducer& reducer_for(const LinkKey& link);
  Reception on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, Frame frame);
  void on_break(const LinkKey& link);
  void report_download();
  void check_download();

  SessionConfig config_;
  Transport& transport_;
  StatusCell& status_;
  std::function<void(RankMessage)> tell_rank_zero_;
  BufferPool pool_;
  LinkMonitor monitor_;
  Time now_{};

  std::shared_ptr<const View> view_ = std::make_shared<View>();
  std::map<Id, Layout> layouts_;
  bool makes_calls_ = false;
  Reason failure_;
  Fetched reported_;

  std::deque<Request> requests_;
  RoundRunner rounds_;
  CallRunner calls_;
};

}  // namespace zeroband
