// What a round sends and what its mean does, on one rank. There are two modes: OuterOptimizer for
// DiLoCo, and GradientMean for ddp and dpu.
//
// preview() and apply() run on the stepper's thread, after the commit and before the next round is
// submitted. read() runs on workers in between. All else runs on the data thread.
#pragma once

#include <mutex>

#include "base/shared_loop.h"
#include "diloco/local_model.h"
#include "diloco/update.h"
#include "state/run_state.h"
#include "state/sharers.h"

namespace zeroband {

class Mode : public RunState {
 public:
  // With no `sharers`, the rank is its only one.
  Mode(std::shared_ptr<const LocalModel> model, std::shared_ptr<Sharers> sharers)
      : model_(std::move(model)),
        sharers_(sharers ? std::move(sharers) : Sharers::alone(model_->rank)) {}

  [[nodiscard]] const std::shared_ptr<const LocalModel>& model() const { return model_; }
  [[nodiscard]] const std::shared_ptr<Sharers>& sharers() const { return sharers_; }
  [[nodiscard]] bool keeps(const Tiling& tiling, const Chunk& chunk) const final {
    return sharers_->keeps(model_->rank, chunk.id, tiling.holder(chunk, model_->layout_id));
  }
  // Those that are free help with preview() and apply(). Null if there are none.
  void use_workers(Executor* workers) { workers_ = workers; }

  // Writes `scale` times what the round sends of this segment, and returns the sum of its squares
  // before scaling. `given` are the script's values.
  [[nodiscard]] virtual double read(const Segment& segment, const ShardArray& given, float scale,
                                    std::span<float> out) const = 0;
  // What codecs have lost of this island's contributions, by LocalModel::offset_of(). Empty unless
  // a round with error feedback has been applied, or a checkpoint has brought it.
  [[nodiscard]] virtual std::span<const float> residual() const { return {}; }
  // Of what must be equal on all islands when a round begins.
  [[nodiscard]] virtual Id digest_of(const Segment& /*segment*/) const { return 0; }
  // A state that the core holds is sealed: its digests are noted whenever it rightly changes, so
  // that one island alone can tell when it has changed in any other way.
  [[nodiscard]] virtual bool is_sealed() const { return false; }
  // Takes the values as they are for this version, unless they have been sealed as that already.
  virtual void seal_as(Id /*version*/) {}
  // What the digests of the round's segments on this rank should add up to.
  [[nodiscard]] virtual Id seal_of(const RoundPlan& /*plan*/) const { return 0; }
  // For each shard; none until it is sealed. Those of a parameter's shards add up to one value,
  // however it is cut and wherever it stands in the model.
  [[nodiscard]] virtual std::vector<Id> seals() const { return {}; }

  // These two cover the chunks that this rank keeps.
  // For a round that the script has overlapped: writes what it needs of the committed update to
  // `out`. The state stays as it is, because a checkpoint still has the round in flight.
  virtual void preview(const Update& update, const ShardArrays& given,
                       const ShardArrays& out) const = 0;
  // Takes the update in, and writes what the script needs of it to `out`, where there is an array.
  virtual void apply(const Update& update, const ShardArrays& out) = 0;
  // Once every sharer has applied it.
  virtual void settle(const Update& /*update*/) {}
  // While this is held, nothing is donated from the state.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const {
    return std::unique_lock(mutex_);
  }

  // The values are those of this version, with no history behind it.
  virtual void start_at(Id /*version*/) {}
  // An operation has ended well, with this update if it held a round.
  virtual void on_commit(const std::optional<Update>& update) = 0;
  // No island is behind, so nothing need be kept for one.
  virtual void forget_updates() {}

  // An empty state of the same model, to fetch into. It reads this one, which must outlive that.
  [[nodiscard]] virtual std::shared_ptr<Mode> blank() const = 0;
  // Once everything has been fetched. Returns what the script must load, if anything.
  virtual std::optional<Buffer> complete() = 0;

  // A mode whose state lives in the script asks it for a snapshot when an island needs one.
  [[nodiscard]] virtual bool lacks_snapshot() const { return false; }
  virtual void provide_snapshot(const Buffer& /*snapshot*/) {}

 protected:
  // Calls visit(chunk, its result) for the chunks that this rank keeps, on any threads.
  template <class Visit>
  void for_each_result(const Update& update, Visit visit) const {
    const auto body = [&](size_t index) {
      if (!update.results[index].empty()) visit(update.chunks[index], update.results[index].data());
    };
    if (workers_ != nullptr) return run_shared_loop(*workers_, update.chunks.size(), body);
    for (size_t index = 0; index < update.chunks.size(); ++index) body(index);
  }

  mutable std::recursive_mutex mutex_;

 private:
  std::shared_ptr<const LocalModel> model_;
  std::shared_ptr<Sharers> sharers_;
  Executor* workers_ = nullptr;
};

}  // namespace zeroband
