// The life of a round on one rank's data thread, as the island's directives drive it:
//
//   start()   encodes the fragment and runs the all-reduce, again after each change of members;
//   fetch()   downloads the run's state instead, if this island has fallen behind;
//   adopt()   puts that in place of its own, after which the round starts with no weight;
//   finish()  logs the committed update, and hands it over to be applied.
//
// It holds the mode, which is the rank's state, and donates from it to other islands meanwhile.
// What comes before and after, on the training thread, is in schedule.h.
#pragma once

#include "collective/reducer.h"
#include "diloco/round_reduction.h"
#include "state/fetcher.h"

namespace zeroband {

// What the training thread gives to a round. The arrays must not change until it is over.
struct RoundInput {
  ShardArrays given;
  Id digest = 0;  // Of whatever else must be equal on all islands at this round.
};

// What it gets back from a round or a join.
struct RoundOutput {
  std::optional<Update> update;
  std::shared_ptr<Mode> adopted;   // The run's state, if the island had fallen behind,
  std::optional<Buffer> snapshot;  // and the part of it that the script must load.
};

class RoundRunner {
 public:
  RoundRunner(RankContext context, std::function<void()> ask_for_snapshot);

  void attach(std::shared_ptr<Mode> mode, StateVersion version);
  // The view's layouts are left out of it, and given beside it.
  void on_view(const View& view, const std::map<Id, Layout>& layouts);

  void start(const Start& start, const View& view, const RoundInput& input,
             std::function<void(Done)> on_done);
  void fetch(const Fetch& fetch);
  void adopt(const StateVersion& version);
  RoundOutput finish(const Outcome& outcome);
  // Ends the all-reduce or the download.
  void drop();
  void provide_snapshot(const Buffer& snapshot);

  // A frame on a transfer link.
  Reception on_transfer_header(const LinkKey& from, const FrameHeader& header);

  Reducer& reducer() { return reducer_; }
  Fetcher& fetcher() { return fetcher_; }
  // Null until the island trains a model in the view.
  [[nodiscard]] const Tiling* tiling() const { return tiling_.get(); }
  [[nodiscard]] const Mode* mode() const { return mode_.get(); }

 private:
  std::optional<Donation> answer(const LinkKey& from, const TransferFields& request);

  RankContext context_;
  std::function<void()> ask_for_snapshot_;
  std::shared_ptr<Mode> mode_;
  StateVersion version_;  // The latest that has committed, whether or not it has been applied.
  std::shared_ptr<const Tiling> tiling_;
  std::vector<Id> tiled_;  // The layouts that it was made for.
  bool anyone_behind_ = false;

  RoundOutput output_;
  RoundPlan plan_;
  bool snapshot_asked_ = false;
  std::shared_ptr<const RoundReduction> reduction_;
  std::shared_ptr<Mode> fetched_;
  Fetcher fetcher_;
  Reducer reducer_;
};

}  // namespace zeroband
