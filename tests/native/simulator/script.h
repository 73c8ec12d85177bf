// A training script, in the part that Python plays: it takes steps, asks the schedule what to do,
// and moves values. This is what all modes share: joins, calls, revisions and checkpoints.
//
// One object stands for all of an island's ranks, which its own collectives keep in step anyway.
// Each rank still has its own schedule, mode and shards.
#pragma once

#include "diloco/schedule.h"
#include "observer.h"
#include "rank.h"
#include "timetable.h"

namespace zeroband::simulation {

class Site;

// Of the whole model, so that another sharding can load it.
struct Checkpoint {
  SavedSchedule schedule;
  size_t parameters = kFirstParameters;
  State state;
  Values weights;
  Values sent;      // What the round in flight was given.
  Values residual;  // Empty until a round has left one.
  Timetable timetable;
  int32_t index = -1;
  uint64_t step = 0;          // Of the run.
  bool damaged = false;       // Its checksums show that at the load.
  bool weights_only = false;  // The script loads them, and knows nothing of their run.
};

class Script {
 public:
  Script(const Script&) = delete;
  Script& operator=(const Script&) = delete;
  virtual ~Script() = default;

  // Does all that it can do now.
  void advance();
  // Makes its weights non-finite.
  void spoil();
  [[nodiscard]] bool is_between_rounds() const {
    return stage_ == Stage::train && !round_.submission;
  }
  // Makes its next step enormous, but finite.
  void blow_up();
  // Changes one value of one rank's outer state. If it is `resealed`, nothing on the island shows
  // that.
  virtual void damage(bool /*resealed*/) {}
  // After SIGTERM: no wait keeps its handler from running.
  [[nodiscard]] bool exits() const;

  [[nodiscard]] const State& state() const { return own_.state; }
  // As of its latest step.
  [[nodiscard]] const std::optional<Checkpoint>& checkpoint() const { return saved_; }
  [[nodiscard]] bool finished() const { return schedules_.front()->finished(); }
  [[nodiscard]] bool has_shared_every_step() const { return own_.timetable.all_sent(); }

  uint64_t losses = 0;                          // Times that it has lost its steps since it joined,
  uint64_t returns = 0;                         // and caught up without losing them.
  Time training_until{};                        // It begins nothing before then.
  std::function<float(size_t parameter)> rate;  // If set, a factor for its steps.

 protected:
  // One rank's part of the model.
  struct Local {
    std::shared_ptr<const LocalModel> model;
    std::vector<size_t> positions;
    std::shared_ptr<Sharers> sharers;
    std::shared_ptr<Mode> mode;
    Values staged;
  };
  struct Pending {
    std::shared_ptr<Submission> submission;
    std::vector<std::shared_ptr<Work>> works;  // By rank.

    [[nodiscard]] Result& result(size_t rank) const { return works[rank]->result(); }
    [[nodiscard]] const Update& update(size_t rank) const {
      return result(rank).round.update.value();
    }
    [[nodiscard]] const Outcome& outcome() const { return result(0).outcome; }
  };

  Script(Site& site, const std::optional<Checkpoint>& checkpoint,
         const std::function<std::unique_ptr<Schedule>()>& make_schedule);

  // Calls a method of every rank's schedule, and returns what they must all say.
  template <class Result, class Kind, class... Arguments>
  auto ask(Result Kind::* method, const Arguments&... arguments) {
    const auto of = [&](size_t rank) {
      return std::invoke(method, static_cast<Kind&>(*schedules_[rank]), arguments...);
    };
    if constexpr (std::is_void_v<decltype(of(0))>) {
      for (size_t rank = 0; rank < schedules_.size(); ++rank) of(rank);
    } else {
      auto first = of(0);
      for (size_t rank = 1; rank < schedules_.size(); ++rank) {
        require(of(rank) == first, "the schedules of an island's ranks disagree");
      }
      return first;
    }
  }
  [[nodiscard]] const Schedule& schedule() const { return *schedules_.front(); }

  // Saves a checkpoint, lets a step's time pass, and returns the gradient at these weights.
  Values take_step(const Values& weights);
  bool wants_revision();
  // Gives the plan's fragments of `own_.sent` to the ranks. `weight` is by the script's own count.
  void submit_round(Operation operation, const RoundPlan& plan, uint64_t weight);
  void call_beside_round();
  [[nodiscard]] bool round_is_over() const { return is_over(round_); }
  void await_round() { awaited_ = &round_; }

  static ShardArrays arrays_of(Local& local, const RoundPlan& plan);
  // Puts the ranks' arrays together. Replicas must be equal.
  [[nodiscard]] Values gather(const std::function<std::span<const float>(size_t rank)>& of) const;

  Site& site_;
  Environment& environment_;
  Checkpoint own_;
  std::vector<Local> locals_;

 private:
  enum class Stage : uint8_t { join, train, poll };

  // What each mode supplies.
  // Takes a step, or does one thing that the schedule asks for.
  virtual void train() = 0;
  [[nodiscard]] virtual std::shared_ptr<Mode> make_mode(const Local& local) const = 0;
  // After a join, a round or a poll.
  virtual void carry_out(Effect effect, const Pending& done) = 0;

  [[nodiscard]] virtual Buffer snapshot(const Local& /*local*/) const { return {}; }

  void act();
  void rest(Time duration);
  void submit(Pending& pending, std::vector<Request> requests, Part part);
  static bool is_over(const Pending& pending);
  void provide_snapshots();

  [[nodiscard]] std::vector<uint32_t> firsts_of_sharers() const;
  void join();
  void finish_round();
  Effect effect_of(const Pending& done);
  void revise(const Outcome& outcome, bool after_join);
  void rebuild(size_t parameters, uint64_t new_values);
  void call();
  void finish_call();

  std::vector<std::unique_ptr<Schedule>> schedules_;
  std::optional<Checkpoint> saved_;
  Stage stage_ = Stage::join;
  Pending round_;  // Or a join, or a poll.
  Pending call_;
  const Pending* awaited_ = nullptr;
  std::deque<std::string> calls_;  // The purposes of those that are due before anything else.
  std::vector<Buffer> call_data_;  // By rank.
  uint64_t calls_since_round_ = 0;
  uint64_t draws_ = 0;
  uint64_t steps_ = 0;
  bool loaded_ = false;
  bool blows_up_ = false;
  bool keeps_steps_ = false;  // The next join offers a revision of the state that it trained on.
  bool had_steps_ = false;
  size_t wanted_ = 0;  // Parameters, after the revision that is under way.
};

std::unique_ptr<Script> diloco_script(Site& site, const std::optional<Checkpoint>& checkpoint);
std::unique_ptr<Script> gradient_script(Site& site, const std::optional<Checkpoint>& checkpoint);

}  // namespace zeroband::simulation
