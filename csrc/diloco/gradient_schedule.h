// The schedule of ddp and dpu: one round in each turn of an optimizer.
//
// In ddp a turn waits for its own round. In dpu, whose plan has an overlap of one step, a turn
// takes the mean of the previous turn's round and leaves its own in flight.
#pragma once

#include "diloco/schedule.h"

namespace zeroband {

class GradientSchedule final : public Schedule {
 public:
  using Schedule::Schedule;

  // `opens_step`: an iteration with several backward passes has several turns, and this is its
  // first. `overflowed`: the island's gradients are not to count.
  void open_turn(bool opens_step, bool overflowed);
  // When there is nothing more to do, the caller closes the turn and applies the latest mean.
  [[nodiscard]] StepAction next() const;
  // True if that has counted a step. Called before the turn's round and before its close.
  bool count_step();
  void close_turn() { send_fragment(); }

  [[nodiscard]] uint64_t unshared_steps() const override { return 0; }
  [[nodiscard]] bool delayed() const { return version_.plan.overlap > 0; }
  // A round has ended in this turn.
  [[nodiscard]] bool landed() const { return landed_; }
  // Comparing weights reads all of them, so only some rounds do.
  [[nodiscard]] bool compares_weights() const;

  // `at_end`: the script is at its last step.
  Operation begin(bool at_end, bool revises);
  Effect finish(const Outcome& outcome, bool adopted) override;
  Effect on_join(const Outcome& outcome, bool adopted, bool keeps_steps) override;
  // The step is lost instead: its gradients are not applied.
  void abandon() override;

 private:
  bool opens_step_ = false;
  bool counted_ = false;
  bool stale_ = false;  // The gradients are not those of the run's weights.
  bool sent_ = false;
  bool landed_ = false;
};

}  // namespace zeroband
