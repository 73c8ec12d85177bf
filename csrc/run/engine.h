// A rank's data side. It runs the caller's operations one at a time, as the leader directs.
#pragma once

#include "collective/call.h"
#include "run/board.h"
#include "run/breaks.h"
#include "run/round_summand.h"
#include "run/routes.h"
#include "run/transfers.h"

namespace zeroband {

struct Job {
  Operation operation;
  std::shared_ptr<Ticket> ticket;
  Call call;            // For a call.
  ShardArrays weights;  // For a round.
  Id digest = 0;        // Of whatever else must be equal on all islands at this round.
};

class Engine {
 public:
  Engine(Loop& loop, const Security& security, Position position, const Profile& profile,
         Board& board, std::function<void(RankMessage)> tell_leader);

  void accept(Opened opened);
  void prepare_for_calls();
  void attach(std::shared_ptr<OuterState> state, Lineage lineage);
  void submit(Job job);
  void provide_snapshot(const std::shared_ptr<Ticket>& ticket, Buffer snapshot);
  void set_figures(const Figures& figures) { figures_ = figures; }
  void on_directive(Directive directive);

 private:
  void on_view(View view);
  void replan();
  void start(const Start& start);
  Terms terms_of(const Start& start);
  void on_complete();
  void finish(const Outcome& outcome);
  void halt(const std::string& reason);
  void begin_next();
  void drop_attempt();

  Intake on_header(const LinkKey& from, const FrameHeader& header);
  void on_frame(const LinkKey& from, Frame frame);
  void on_break(const LinkKey& link);
  void report_download();
  void tick();

  Loop& loop_;
  Position position_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  Board& board_;
  std::function<void(RankMessage)> tell_leader_;
  BufferPool pool_;
  Links links_;
  Transfers transfers_;
  Breaks breaks_;

  View view_;
  std::map<Id, Layout> layouts_;
  std::shared_ptr<const Tiling> tiling_;
  bool makes_calls_ = false;
  bool accepts_ = false;
  std::string failure_;

  std::deque<Job> jobs_;
  Result result_;
  bool snapshot_asked_ = false;
  Id ballot_ = 0;
  // Frames from before these positions are stale.
  std::pair<uint64_t, uint64_t> across_;
  uint64_t starts_ = 0;
  std::optional<CallSummand> call_;
  std::optional<RoundSummand> round_;
  std::shared_ptr<Exchange> exchange_;

  Fetched reported_;
  LinkHealth health_;
  Figures figures_;
  Time pulsed_{};
  Ticker ticker_;
};

}  // namespace zeroband
