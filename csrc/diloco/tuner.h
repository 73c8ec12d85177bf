// The tuner: a pure function from what has been measured to the choice for the next periods.
//
// It spends what costs least in loss first: fragments with a few steps of overlap, then coarser
// codecs with error feedback, and only then a longer period.
#pragma once

#include <cstdint>
#include <optional>

#include "protocol/plan.h"

namespace zeroband {

struct Measured {
  double values = 0;
  uint32_t islands = 2;
  uint32_t most_rounds = UINT32_MAX;  // Into which the model's tensors can be divided.
  double seconds_per_byte = 0;        // Of what one island sends.
  double round_trip = 0;
  double pace = 0;           // Seconds a step, on the fastest island,
  double slowest_pace = 0;   // and on the slowest.
  double host_seconds = 0;   // What a period's rounds take from the training thread.
  uint64_t total_steps = 0;  // 0 if the run's length is not known.
  bool in_lockstep = false;  // All islands must take the same steps.
};
ZEROBAND_RECORD(Measured, values, islands, most_rounds, seconds_per_byte, round_trip, pace,
                slowest_pace, host_seconds, total_steps, in_lockstep)

// What each island sends for a value in a round.
double wire_bytes(CodecId up, CodecId down, uint32_t islands);
// From the last island's start to the last result, for a round that sends nothing.
double least_transfer(double round_trip, uint32_t islands);
// What a blocking round of the whole model would take.
double round_seconds(const Choice& choice, const Measured& measured);
// The most that a run may wait in a period of this length, and keep its starting plan.
double tolerated_wait(double period_seconds);

// The policy's own values.
Choice starting_choice(const Policy& policy);
// For a run that has left its starting plan. `current` stays unless another is clearly better.
Choice choose(const Policy& policy, const Measured& measured, const std::optional<Choice>& current);

std::string describe(const Choice& choice);
std::string describe(const Measured& measured);

}  // namespace zeroband
