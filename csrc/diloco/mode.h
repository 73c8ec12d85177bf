// What a round sends and what its mean does, on one rank. There are two modes: OuterOptimizer for
// DiLoCo, and GradientMean for ddp and dpu.
//
// apply() runs on the training thread, after the commit and before the next round is submitted.
// read() runs on workers in between. All else runs on the data thread.
#pragma once

#include "diloco/local_model.h"
#include "diloco/update.h"
#include "state/run_state.h"

namespace zeroband {

class Mode : public RunState {
 public:
  explicit Mode(std::shared_ptr<const LocalModel> model) : model_(std::move(model)) {}

  [[nodiscard]] const std::shared_ptr<const LocalModel>& model() const { return model_; }

  // Writes `scale` times what the round sends of this segment, and returns the sum of its squares
  // before scaling. `given` are the script's values.
  [[nodiscard]] virtual double read(const Segment& segment, const ShardArray& given, float scale,
                                    std::span<float> out) const = 0;
  // Of what must be equal on all islands when a round begins.
  [[nodiscard]] virtual Id digest_of(const Segment& /*segment*/) const { return 0; }
  // A state that the core holds is sealed: its digests are noted whenever it rightly changes, so
  // that one island alone can tell when it has changed in any other way.
  [[nodiscard]] virtual bool is_sealed() const { return false; }
  // Takes the values as they are for this version, unless they have been sealed as that already.
  virtual void seal_as(Id /*version*/) {}
  // What the digests of the fragment's segments on this rank should add up to.
  [[nodiscard]] virtual Id seal_of(uint32_t /*fragment*/) const { return 0; }
  // Takes in a committed update, and writes what the script needs of it to `out`, if there is any.
  virtual void apply(const Update& update, const ShardArrays& out) = 0;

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

 private:
  std::shared_ptr<const LocalModel> model_;
};

}  // namespace zeroband
