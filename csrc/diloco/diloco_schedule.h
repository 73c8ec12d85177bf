// DiLoCo's schedule: a round for one fragment after each gap, which may overlap the next few steps.
//
// In a tuned run each island may have its own gap, and a round may land whenever it has arrived. An
// island that has missed rounds keeps its steps, which then count for less.
#pragma once

#include "diloco/pace_meter.h"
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
  // What rounds have taken from the training thread, without waits.
  void count_host(double seconds) { host_seconds_ += seconds; }
  // The script makes calls on the global group, so all islands must take the same steps.
  void keep_in_lockstep() { in_lockstep_ = true; }
  // Rounds are to follow until all islands have the same weights.
  void sync();
  [[nodiscard]] bool is_last_of_sync() const {
    return sync_rounds_ == 1 || version_.stop_rounds == 1;
  }
  // The round in flight lands after any step by which it has arrived. The caller tells every rank's
  // schedule of that at the same step.
  [[nodiscard]] bool awaits_arrival() const;
  void note_arrival() { arrived_ = true; }
  // How far the run had gone on without this island, when it last caught up.
  [[nodiscard]] double missed_periods() const { return missed_periods_; }
  // The script has taken its last step.
  void close() { closes_ = !finished(); }
  [[nodiscard]] StepAction next(Occasion occasion) const;
  // Whether the step that is being taken will be followed by a write to the weights.
  [[nodiscard]] bool writes_after_this_step() const;

  // `how` is one of the begin actions.
  Operation begin(StepAction how, bool revises);
  Effect finish(const Outcome& outcome, bool adopted) override;
  Effect on_join(const Outcome& outcome, bool adopted, bool keeps_steps) override;
  bool take_end() override;
  void abandon() override;
  void use_fragments_of(const Policy& policy) override;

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
  [[nodiscard]] bool timed() const { return policy_.period_steps == 0 && !policy_.tuned; }
  [[nodiscard]] bool stops() const { return version_.stop_rounds > 0; }
  [[nodiscard]] StepAction due(Occasion occasion) const;
  void add_tuning(Operation& operation);
  Effect end_round(const Outcome& outcome, bool adopted);
  void keep_steps(const Outcome& outcome);
  void follow_the_run(const Outcome& outcome, uint64_t position, bool was_away);
  void follow_closing(const Outcome& outcome);

  bool overlapped_ = true;  // Of the round in flight. A checkpoint's always is.
  bool closes_ = false;     // Closing rounds are to begin once nothing is in flight.
  uint32_t closing_ = 0;    // Those still to be held.
  std::optional<Displaced> displaced_;
  double timed_seconds_ = 0;
  uint64_t timed_steps_ = 0;
  uint32_t sync_rounds_ = 0;  // Still to be held. In a tuned run it is 1 until one is complete.

  // Of a tuned run.
  PaceMeter pace_;
  double host_seconds_ = 0;
  bool in_lockstep_ = false;
  bool arrived_ = false;
  std::optional<uint64_t> synced_at_;  // See Operation.
  uint64_t joined_at_ = 0;             // The run's steps before this script's first.
  uint64_t uncounted_ = 0;     // Steps from before it last caught up, which no round has as work.
  uint64_t stale_until_ = 0;   // Its step at that time,
  double missed_periods_ = 0;  // and how far the run had gone on without it.
};

}  // namespace zeroband
