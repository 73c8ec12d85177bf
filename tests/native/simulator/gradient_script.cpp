// A script that trains with ddp or dpu. Its optimizer is Nesterov SGD with the policy's rates, so
// the reference checks its weights as it does an anchor.
#include "diloco/gradient_mean.h"
#include "diloco/gradient_schedule.h"
#include "site.h"

namespace zeroband::simulation {
namespace {

class GradientScript final : public Script {
 public:
  GradientScript(Site& site, const std::optional<Checkpoint>& checkpoint)
      : Script(site, checkpoint, [&] {
          return std::make_unique<GradientSchedule>(site.environment.conditions.policy, site.id,
                                                    name_of(site.slot));
        }) {
    open_turn();
  }

 private:
  void open_turn() {
    gradient_ = take_step(own_.state.anchor);
    ask(&GradientSchedule::open_turn, true, false);
    stale_ = sent_ = landed_ = false;
  }

  void train() override {
    const StepAction action = ask(&GradientSchedule::next);
    require(action != StepAction::join, "a second join");
    if (action == StepAction::finish) return await_round();
    ask(&GradientSchedule::count_step);
    const bool delayed = schedule().policy().overlap > 0;
    if (action == StepAction::none) {
      require(delayed ? sent_ : landed_ && !schedule().in_flight(), "a step had no round");
      ask(&GradientSchedule::close_turn);
      return open_turn();
    }
    require(delayed ? !sent_ : !landed_, "a step had two rounds");
    require(delayed == (action == StepAction::begin_overlapped), "a round has the wrong overlap");
    const Operation operation = ask(&GradientSchedule::begin, false, wants_revision());
    require(operation.weight == (stale_ ? 0U : 1U), "a round's weight is not its one fresh step");
    own_.sent = gradient_;
    own_.sent.resize(own_.state.anchor.size());  // A revision may have come between.
    sent_ = true;
    submit_round(operation, {}, operation.weight);
    if (delayed) call_beside_round();
  }

  [[nodiscard]] std::shared_ptr<Mode> make_mode(const Local& local) const override {
    return std::make_shared<GradientMean>(local.model, local.sharers);
  }

  // The rank's weights, and then its momentum.
  [[nodiscard]] Buffer snapshot(const Local& local) const override {
    const size_t count = local.positions.size();
    Buffer packed = Buffer::allocate(2 * count * sizeof(float));
    for (size_t i = 0; i < count; ++i) {
      packed.floats()[i] = own_.state.anchor[local.positions[i]];
      packed.floats()[count + i] = own_.state.momentum[local.positions[i]];
    }
    return packed;
  }

  void load_snapshot(const Pending& done) {
    const auto half = [&](size_t which) {
      return gather([&](size_t rank) {
        const std::span<float> packed = done.result(rank).round.snapshot.value().floats();
        return packed.subspan(which * packed.size() / 2, packed.size() / 2);
      });
    };
    own_.state = {half(0), half(1)};
    environment_.reference.check_state(done.submission->adopted, own_.state);
    stale_ = true;
  }

  void carry_out(Effect effect, const Pending& done) override {
    const Outcome& outcome = done.outcome();
    require((done.submission->adopted != 0) == (effect == Effect::adopt), "an adoption was missed");
    if (effect == Effect::adopt) load_snapshot(done);
    for (size_t rank = 0; rank < locals_.size(); ++rank) {
      const std::optional<Update>& update = done.result(rank).round.update;
      if (update) locals_[rank].mode->apply(*update, arrays_of(locals_[rank], {}));
    }
    if (effect == Effect::apply || (effect == Effect::adopt && outcome.has_weight())) descend();
    environment_.reference.check_state(outcome.state.id, own_.state);
    landed_ = done.submission->kind == OpKind::round || outcome.ballot != 0;
    if (effect != Effect::resend) return;
    const Operation operation = ask(&Schedule::resend);
    submit_round(operation, {}, operation.weight);
  }

  void descend() {
    const Policy& policy = schedule().policy();
    const Values mean = gather([&](size_t rank) { return std::span(locals_[rank].staged); });
    auto& [weights, momentum] = own_.state;
    for (size_t i = 0; i < mean.size(); ++i) {
      momentum[i] = (policy.momentum * momentum[i]) + mean[i];
      weights[i] -= policy.lr * (mean[i] + (policy.momentum * momentum[i]));
    }
  }

  // Of this turn.
  Values gradient_;
  bool stale_ = false;  // The weights have been replaced since the gradient was taken.
  bool sent_ = false;
  bool landed_ = false;
};

}  // namespace

std::unique_ptr<Script> gradient_script(Site& site, const std::optional<Checkpoint>& checkpoint) {
  return std::make_unique<GradientScript>(site, checkpoint);
}

}  // namespace zeroband::simulation
