// When an island holds its rounds, and what each one's outcome means for the script. It runs on the
// training thread, and touches no tensor, socket or clock.
//
// The caller counts its steps, asks next() what to do, and does it:
//
//   begin...  stage the plan's fragment, and submit the Operation that begin() returns;
//   finish    wait for the outcome, give it to finish(), and carry out the Effect.
//
// Every rank has its own schedule. They stay equal, because they see the same steps and outcomes.
// What happens between the submission and the outcome is in round_runner.h.
#pragma once

#include "protocol/operation.h"

namespace zeroband {

enum class StepAction : uint8_t {
  none,
  join,              // Offer the state to the run.
  begin,             // A round during which the script stands still.
  begin_overlapped,  // The script trains on, so the round needs a copy of its values.
  begin_closing,     // One of the last rounds, one for each fragment, that make the final model.
  begin_again,       // The round that a revision took the place of.
  begin_sync,        // One of the rounds of a sync().
  begin_probe,       // A round that only times the links, and needs no values.
  finish,
};

// What the script's tensors need after an operation. Its update, if any, is applied in every case.
enum class Effect : uint8_t {
  none,
  apply,    // Write the round's result.
  adopt,    // Take the run's state, and lose the steps since the last round.
  merge,    // Take the run's state, but keep the steps on tensors whose anchor is the same.
  rebase,   // Take the run's state, and move the weights as far as the anchor has moved.
  discard,  // This island's values were not finite: go back to the anchor.
  resend,   // Submit resend(): a checkpoint's round in flight is still due.
  conform,  // The run has another model: take that, and join again.
};

struct StepCounts {
  std::vector<uint64_t> sent_at;  // For each fragment, the step at which it was last sent.
  uint64_t steps = 0;
  uint64_t round_at = 0;  // The step at which the latest round began.
  uint64_t gap = 0;       // Steps from there to the next.
};
ZEROBAND_RECORD(StepCounts, sent_at, steps, round_at, gap)

struct RoundInFlight {
  uint64_t weight = 0;  // Steps since its fragment was last sent.
  uint64_t steps = 0;   // Steps since the previous round.
  uint32_t fragment = 0;
  uint32_t span = 1;
};
ZEROBAND_RECORD(RoundInFlight, weight, steps, fragment, span)

// All that a checkpoint keeps of a schedule.
struct SavedSchedule {
  StateVersion version;
  StepCounts counts;
  std::optional<RoundInFlight> in_flight;
};
ZEROBAND_RECORD(SavedSchedule, version, counts, in_flight)

// What the schedules of all modes have in common.
class Schedule {
 public:
  // After this many non-finite updates running, the island must leave the run.
  static constexpr int kMaxBadRounds = 3;

  Schedule(const Policy& policy, Id island, std::string name);
  virtual ~Schedule() = default;

  // The island's own, as the run has amended it.
  [[nodiscard]] const Policy& policy() const { return policy_; }
  // The version to offer; after a join, the latest that this island has committed.
  [[nodiscard]] const StateVersion& version() const { return version_; }
  [[nodiscard]] const StepCounts& counts() const { return counts_; }
  [[nodiscard]] bool in_flight() const { return in_flight_.has_value(); }
  [[nodiscard]] bool joined() const { return joined_; }
  // The run's count of steps, with those that this island has taken since its last commit.
  [[nodiscard]] uint64_t global_step() const;
  // Steps that some fragment has not had in a committed round.
  [[nodiscard]] virtual uint64_t unshared_steps() const;
  [[nodiscard]] bool keeps_failing() const { return bad_rounds_ >= kMaxBadRounds; }

  // The end. `total` is the step at which training ends, or 0.
  void set_total(uint64_t total) { total_ = total; }
  [[nodiscard]] uint64_t total() const { return total_; }
  [[nodiscard]] bool finished() const { return finished_; }
  // True if the latest commit has just made the final model. No round is due after that.
  virtual bool take_end();
  void reopen() { finished_ = false; }

  // The order to stop for which the island is now to stand still; else 0.
  [[nodiscard]] Id stop_due() const {
    return joined_ && version_.stop_rounds == 0 ? version_.stop : 0;
  }

  // Operations other than the mode's own rounds.
  // `next_model`: the island waits for the others to reach the script's next model.
  [[nodiscard]] Operation join(bool next_model) const;
  [[nodiscard]] Operation resend() const;
  // Within a revision: a round that only carries notes.
  [[nodiscard]] Operation poll() const;
  // `keeps_steps`: the island has offered a revision of the state that it was training on.
  virtual Effect on_join(const Outcome& outcome, bool adopted, bool keeps_steps) = 0;
  // For a round or a poll.
  virtual Effect finish(const Outcome& outcome, bool adopted) = 0;

  // Checkpoints. Restoring nothing starts afresh. A round in flight stays so if it can be sent
  // again under this policy; otherwise its steps go into the next. A tuned run's always do.
  [[nodiscard]] SavedSchedule save() const;
  void restore(const std::optional<SavedSchedule>& saved);
  // A checkpoint's round in flight cannot be sent after all.
  void take_back_round();
  // After SIGTERM has ended a wait. The steps of the round in flight go into the next, and a
  // revision is left to the others.
  virtual void abandon();
  // Whether the state to offer is already the final model.
  void mark_final(bool final) { version_.end = final ? total_ : 0; }

  // Changes of the model, each followed by a join.
  // The state has been made anew, and `id` names its values.
  void set_state_id(Id id);
  // After a revising round and its poll. Where the islands' offers differ, the highest revision
  // wins: that of an island that has loaded weights, and never a newcomer's.
  void revise(bool had_steps, bool loaded);
  // After Effect::conform: the island takes the run's model, or waits for the run to take its own.
  void conform_to(uint64_t revision);
  void outbid(uint64_t revision) { version_.revision = revision + 1; }
  // The script has moved on to its next model, on which it has taken `steps` so far.
  void succeed(const Schedule& previous, uint64_t steps);
  // The run's amendment asks for other fragments than the model has, which takes a revision.
  [[nodiscard]] bool wants_other_fragments() const;
  // The model is about to be cut as this policy says.
  virtual void use_fragments_of(const Policy& policy);
  // The weights are the anchor again, so no step lies behind any fragment.
  void forget_steps();

 protected:
  [[nodiscard]] Operation operation_for(const RoundInFlight& round) const;
  // Counts the steps behind the plan's fragment as sent.
  RoundInFlight send_fragment();
  void take_version(const StateVersion& version);
  // Takes the outcome's version. Returns the round that was in flight, if any.
  std::optional<RoundInFlight> land(const Outcome& outcome);

  Policy policy_;
  Id island_;
  std::string name_;
  StateVersion version_;
  StepCounts counts_;
  std::optional<RoundInFlight> in_flight_;
  bool joined_ = false;  // The run has accepted the present state.
  // In a tuned run, how far this island was ahead of the run's step when it last began a round.
  int64_t ahead_ = 0;

 private:
  void start_plan();

  Policy own_policy_;
  uint64_t total_ = 0;
  bool finished_ = false;
  int bad_rounds_ = 0;
};

}  // namespace zeroband
