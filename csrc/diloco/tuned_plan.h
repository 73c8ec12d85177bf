// What a commit means in a tuned run: the rates of its outer step, what the tuner learns from it,
// and the next round's plan.
//
// The run keeps its starting plan, in which the islands take the same steps and wait for each
// other, for as long as those waits are small. Its results are then reproducible. Probes before
// the first round show a slow link, so that not even that round is waited for.
#pragma once

#include <span>

#include "protocol/control.h"

namespace zeroband {

// What the coordinator has seen of a round. Times are in seconds.
struct RoundFacts {
  std::vector<const Report*> reports;  // Of the outcome's contributors.
  double transfer = 0;                 // From the last island's start to the last vote.
  double round_trip = 0;
  bool shared_links = false;  // A download or an export ran beside it.
  bool exported = false;      // An export did.
  uint32_t away = 0;          // Islands that it went on without, and whose steps are still to come.
  uint32_t returned = 0;      // Those that have just taken the run's state, with steps to come.
};

// The latest few measurements, the newest last. A new coordinator takes its own.
struct Samples {
  std::vector<double> seconds_per_byte;
  std::vector<double> host_seconds;  // For a period.
};

// The first plan after a start or a resume.
void start_tuning(const Policy& policy, StateVersion& state);

// The outcome's state still has the plan that was in force. These come before and after the round
// is counted in that state. The second returns a line for the log if the tuner has chosen anew.
void judge_round(const Policy& policy, const RoundFacts& facts, Outcome& outcome);
std::string plan_next_round(const Model& model, const Policy& policy, const RoundFacts& facts,
                            Samples& samples, Outcome& outcome);

// Some island is in a sync() that a script at this step has yet to pass. Its steps then make up
// what it lacks, and do not move the run on.
bool is_waited_for(const Outcome& outcome, uint64_t script_step);
// The steps that an island takes from the outcome's round to the next.
uint64_t gap_after(const Outcome& outcome, Id island);
// The same for an island that has taken the run's state within the outcome's round.
uint64_t gap_after_catching_up(const Outcome& outcome, Id island);

}  // namespace zeroband
