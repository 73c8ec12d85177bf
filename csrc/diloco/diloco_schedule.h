// DiLoCo's schedule: a round for one fragment after each gap, which may overlap the next few steps.
#pragma once

#include "diloco/schedule.h"

namespace zeroband {

// Why the caller asks what to do. It asks again after each action, until there is none.
enum class Occasion : uint8_t {
  step,   // A step has ended, so a round may be due.
  land,   // Nothing may stay in flight.
  other,  // Only what an outcome has called for is done.
};

class DiLoCoSchedule final : public Schedule {
 public:
  using Schedule::Schedule;

  // `seconds` is what the step took, without waits for rounds; 0 if that is not known.
  void count_steps(uint64_t count, double seconds);
  // The script has taken its last step.
  void close() { closes_ = !finished(); }
  [[nodiscard]] StepAction next(Occasion occasion) const;
  // Whether the step that is being taken will be followed by a write to the weights.
  [[nodiscard]] bool writes_after_this_step() const;

  // `how` is one of the begin actions; sync() may also begin a round that is not due.
  Operation begin(StepAction how, bool revises);
  Effect finish(const Outcome& outcome, bool adopted) override;
  Effect on_join(const Outcome& outcome, bool adopted, bool keeps_steps) override;
  bool take_end() override;

  // The first `steps` were a trial, such as a search for the learning rate, and do not count.
  // `at_end`: those that are left still reach the total.
  void restart_count(uint64_t steps, bool at_end);

 private:
  // A round that a revision has taken the place of.
  struct Displaced {
    uint64_t round = 0;
    std::optional<uint64_t> steps;  // Nothing once the count has begun again.
    double pace = 0;
  };

  [[nodiscard]] uint64_t steps_since_round() const { return counts_.steps - counts_.round_at; }
  [[nodiscard]] bool timed() const { return policy_.period_steps == 0; }
  void follow_closing(const Outcome& outcome);

  bool overlapped_ = true;  // Of the round in flight. A checkpoint's always is.
  bool closes_ = false;     // Closing rounds are to begin once nothing is in flight.
  uint32_t closing_ = 0;    // Those still to be held.
  std::optional<Displaced> displaced_;
  double timed_seconds_ = 0;
  uint64_t timed_steps_ = 0;
};

}  // namespace zeroband
