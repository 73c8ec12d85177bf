// A script that trains with DiLoCo.
#include <cmath>

#include "diloco/diloco_schedule.h"
#include "diloco/outer_optimizer.h"
#include "site.h"

namespace zeroband::simulation {
namespace {

class DiLoCoScript final : public Script {
 public:
  DiLoCoScript(Site& site, const std::optional<Checkpoint>& checkpoint)
      : Script(site, checkpoint,
               [&] {
                 return std::make_unique<DiLoCoSchedule>(site.environment.conditions.policy,
                                                         site.id, name_of(site.slot));
               }),
        pace_(static_cast<double>(1 + (site.slot % 3)) / 64) {
    const Time step_time = environment_.conditions.step_time;
    // A real run has timed 30 steps when it first tunes, and this may have timed one. So it gives
    // the mean step's time.
    const Time mean = 1ms + (environment_.conditions.longest_step / 2);
    if (schedule().policy().tuned) pace_ = std::chrono::duration<double>(mean).count();
    if (step_time > 0ms) pace_ = std::chrono::duration<double>(step_time).count();
    if (environment_.conditions.calls) ask(&DiLoCoSchedule::keep_in_lockstep);
  }

  void damage(bool resealed) override {
    Dice& dice = environment_.dice;
    const Local& local = locals_[dice.below(locals_.size())];
    auto& mode = static_cast<OuterOptimizer&>(*local.mode);
    const size_t at = dice.below(local.positions.size());
    damaged_ = {local.mode, &(dice.one_in(2) ? mode.anchor() : mode.momentum()).floats()[at]};
    environment_.memory_damaged = true;
    flip_damaged_bit();
    if (resealed) mode.seal();
  }

 private:
  void flip_damaged_bit() const {
    if (float* value = damaged_.second)
      *value = std::bit_cast<float>(std::bit_cast<uint32_t>(*value) ^ (1U << 22));
  }

  void train() override {
    const StepAction action = ask(&DiLoCoSchedule::next, Occasion::step);
    if (action == StepAction::none) return step();
    if (action == StepAction::begin_probe) {
      overlapped_ = false;
      own_.timetable.on_probe();
      return submit_round(ask(&DiLoCoSchedule::begin, action, false), {.span = 0}, 0);
    }
    if (action != StepAction::finish) return begin(action);
    own_.timetable.on_wait(closing_);
    await_round();
  }

  void step() {
    const Values gradient = take_step(own_.weights);
    for (size_t i = 0; i < gradient.size(); ++i) own_.weights[i] -= gradient[i];
    own_.timetable.on_step();
    ask(&DiLoCoSchedule::count_steps, uint64_t{1}, pace_);

    if (ask(&DiLoCoSchedule::awaits_arrival) && round_is_over()) ask(&DiLoCoSchedule::note_arrival);
    has_stepped_ = true;
    if (schedule().total() == 0 || schedule().global_step() < schedule().total()) return;
    ask(&DiLoCoSchedule::close);
    closing_ = at_total_ = true;
  }

  void begin(StepAction how) {
    const bool again = how == StepAction::begin_again;
    const bool closes = how == StepAction::begin_closing;
    require(closing_ || !closes, "a closing round before any island has reached the end");
    const Operation operation = ask(&DiLoCoSchedule::begin, how, !again && wants_revision());
    overlapped_ = how == StepAction::begin_overlapped;
    Timetable& timetable = own_.timetable;
    again ? timetable.on_begin_again(operation, at_total_)
          : timetable.on_begin(operation, overlapped_, closes);
    const bool timed = std::exchange(has_stepped_, false) && schedule().policy().period_steps == 0;
    // A round that is begun again may repeat the pace of the one that a revision displaced.
    require(schedule().policy().tuned || operation.pace == (timed ? pace_ : 0) ||
                (again && operation.pace == pace_),
            "a round reports the wrong pace");
    own_.sent = own_.weights;
    submit_round(operation, timetable.fragments(), operation.weight);
    if (overlapped_) call_beside_round();
  }

  [[nodiscard]] std::shared_ptr<Mode> make_mode(const Local& local) const override {
    auto mode = std::make_shared<OuterOptimizer>(local.model, local.sharers);
    for (size_t i = 0; i < local.positions.size(); ++i) {
      mode->anchor().floats()[i] = own_.state.anchor[local.positions[i]];
      mode->momentum().floats()[i] = own_.state.momentum[local.positions[i]];
      if (own_.residual.empty()) continue;
      mode->room_for_residual().floats()[i] = own_.residual[local.positions[i]];
      mode->use_residual();
    }
    return mode;
  }

  void read_state(Id id) {
    const auto mode = [&](size_t rank) -> const OuterOptimizer& {
      return static_cast<const OuterOptimizer&>(*locals_[rank].mode);
    };
    // Damage may lie unseen until its fragment's turn, but no round may be made of it.
    flip_damaged_bit();
    own_.state = {gather([&](size_t rank) { return mode(rank).anchor().floats(); }),
                  gather([&](size_t rank) { return mode(rank).momentum().floats(); })};
    flip_damaged_bit();
    environment_.reference.check_state(id, own_.state);
  }

  void carry_out(Effect effect, const Pending& done) override {
    const Outcome& outcome = done.outcome();
    const Values offered = own_.state.anchor;
    const RoundPlan fragment = own_.timetable.fragments();
    const bool adopted = done.submission->adopted != 0;
    require(
        adopted == (effect == Effect::adopt || effect == Effect::merge || effect == Effect::rebase),
        "an adoption was missed");
    if (adopted) read_state(done.submission->adopted);
    const Values received = take_in(done, effect == Effect::apply, fragment);
    read_state(outcome.state.id);
    read_residual(effect, done);
    count(effect, done);
    own_.timetable.follow(outcome.state.plan);
    if (effect == Effect::apply) {
      write_fragment(fragment, received);
    } else if (effect == Effect::merge) {
      take_changed_parameters(offered);
    } else if (effect == Effect::rebase) {
      ++returns;
      for (size_t i = 0; i < offered.size(); ++i)
        own_.weights[i] += own_.state.anchor[i] - offered[i];
    } else if (effect == Effect::resend) {
      overlapped_ = true;
      submit_round(ask(&Schedule::resend), fragment, own_.timetable.weight());
    } else if (effect != Effect::none) {
      losses += done.submission->kind == OpKind::join ? 0 : 1;
      own_.weights = own_.state.anchor;
      own_.timetable.forget_steps();
    } else {
      require(!outcome.has_weight(), "a round's result was not applied");
    }
  }

  // Every replica has the same, and only a round that has this island's steps changes it.
  void read_residual(Effect effect, const Pending& done) {
    if (locals_.front().mode->residual().empty()) return;
    if (effect == Effect::adopt || effect == Effect::discard) {
      for (const Local& local : locals_) {
        std::ranges::fill(static_cast<OuterOptimizer&>(*local.mode).room_for_residual().floats(),
                          0);
      }
      own_.residual.clear();
    }
    const Values now = gather([&](size_t rank) { return locals_[rank].mode->residual(); });
    own_.residual.resize(now.size());
    environment_.reference.check_residual(done.outcome(), site_.id, own_.residual, now);
    own_.residual = now;
  }

  void count(Effect effect, const Pending& done) {
    const Outcome& outcome = done.outcome();
    closing_ = closing_ || std::ranges::any_of(outcome.contributors, &Contributor::closing);
    if (done.submission->kind == OpKind::join) {
      return own_.timetable.on_join(outcome, effect == Effect::adopt);
    }
    if (outcome.ballot == 0 && effect == Effect::none) own_.timetable.take_back_round();
    if (effect == Effect::rebase) own_.timetable.keep_steps();
    if (schedule().policy().tuned && done.submission->adopted != 0) own_.timetable.start_gap();
    const Contributor* own = outcome.find(site_.id);
    own_.timetable.on_round(outcome, own == nullptr ? 0 : own->pace);
  }

  // Takes the outer step. Returns what the keepers have written for the script: the new weights, or
  // with overlap their change.
  Values take_in(const Pending& done, bool writes, const RoundPlan& fragment) {
    Values received(own_.weights.size(), NAN);
    if (!done.result(0).round.update) return received;
    std::vector<Local> outs = writes ? locals_ : std::vector<Local>();
    for (size_t rank = 0; rank < outs.size(); ++rank) {
      std::ranges::fill(outs[rank].staged, NAN);
      if (!overlapped_) continue;
      locals_[rank].mode->preview(done.update(rank), arrays_of(locals_[rank], fragment),
                                  arrays_of(outs[rank], fragment));
    }
    for (size_t rank = 0; rank < locals_.size(); ++rank) {
      const bool direct = writes && !overlapped_;
      locals_[rank].mode->apply(done.update(rank),
                                direct ? arrays_of(outs[rank], fragment) : ShardArrays());
    }
    for (size_t rank = 0; rank < locals_.size(); ++rank) {
      if (locals_[rank].sharers->size() > 1) locals_[rank].mode->settle(done.update(rank));
    }
    for (const Local& out : outs) {
      for (size_t i = 0; i < out.staged.size(); ++i) {
        if (!std::isnan(out.staged[i])) received[out.positions[i]] = out.staged[i];
      }
    }
    return received;
  }

  // Steps that overlapped the round are kept, on top of the new anchor.
  void write_fragment(const RoundPlan& plan, const Values& received) {
    for (size_t i = 0; i < own_.weights.size(); ++i) {
      if (!plan.covers(fragment_at(i, schedule().policy().fragments))) continue;
      require(received[i] == own_.state.anchor[i] - (overlapped_ ? own_.sent[i] : 0),
              "what the script is given does not lead to the anchor");
      own_.weights[i] = own_.state.anchor[i] + (overlapped_ ? own_.weights[i] - own_.sent[i] : 0);
    }
  }

  void take_changed_parameters(const Values& offered) {
    for (size_t i = 0; i < offered.size(); ++i) {
      if (offered[i] != own_.state.anchor[i]) own_.weights[i] = own_.state.anchor[i];
    }
  }

  double pace_;  // What it says that a step takes. Its multiples are exact.

  bool has_stepped_ = false;  // Since its last round began.
  bool overlapped_ = false;   // Of the round in flight.
  bool at_total_ = false;
  std::pair<std::shared_ptr<Mode>, float*> damaged_;  // A value, and the state that has it.
  bool closing_ = false;  // It, or an island in a round with it, has reached the total.
};

}  // namespace

std::unique_ptr<Script> diloco_script(Site& site, const std::optional<Checkpoint>& checkpoint) {
  return std::make_unique<DiLoCoScript>(site, checkpoint);
}

}  // namespace zeroband::simulation
