// What every commit must come to, worked out in doubles from what the scripts really held. It uses
// none of the core's arithmetic, plans or tilings.
#pragma once

#include <map>
#include <memory>

#include "conditions.h"
#include "protocol/operation.h"
#include "toy_model.h"
#include "violation.h"

namespace zeroband::simulation {

// What one island brings to a ballot, by its script's own account.
struct Part {
  // The whole model's weights or gradients; for a call, the sum over the island's ranks.
  std::shared_ptr<const Values> values;
  uint64_t weight = 0;
  Id from = 0;  // The state that it holds.
  Values residual;
};

class Reference {
 public:
  explicit Reference(const Conditions& conditions)
      : policy_(conditions.policy), gradients_(conditions.gradients) {}

  void on_start(Id ballot, Id island, Part part) {
    ballots_[ballot].parts[island] = std::move(part);
  }
  void on_commit(const Outcome& outcome, bool is_call);
  [[nodiscard]] size_t contributors_to(Id ballot) const;
  // A coordinator has announced this state, though no island may have heard yet.
  void note_work(const StateVersion& state);
  // That any other history has ever had.
  [[nodiscard]] uint64_t most_work_beside(Id history) const;

  // A state that a script has made itself, at its start or in a revision.
  void define(Id id, const State& state);
  // A state that has come from a round or a transfer.
  void check_state(Id id, const State& state);
  void check_residual(const Outcome& outcome, Id island, const Values& before, const Values& after);
  void check_call(Id ballot, const Values& result) const;

 private:
  struct Ballot {
    std::map<Id, Part> parts;  // By island.
    std::optional<Outcome> outcome;
    std::map<Id, Values> residuals;  // That it has left, as far as they have been seen.
  };
  struct Mean {
    std::vector<double> values;
    double error = 0;  // The most that codecs and floats can change any of them.
  };

  [[nodiscard]] RoundPlan plan_of(const Outcome& outcome) const;
  [[nodiscard]] Mean mean_of(const Ballot& ballot, const State& before) const;
  void check_step(const Ballot& ballot, const State& before, const State& after) const;

  Policy policy_;
  bool gradients_;
  std::map<Id, Ballot> ballots_;
  std::map<Id, State> states_;
  std::map<Id, uint64_t> most_work_;  // By history.
};

}  // namespace zeroband::simulation
