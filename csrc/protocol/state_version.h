// What names a state of the run, and the rules of the round that starts from it.
#pragma once

#include <string>
#include <tuple>

#include "base/record.h"
#include "base/types.h"
#include "codec/codec.h"

namespace zeroband {

BOOST_DESCRIBE_ENUM(CodecId, fp32, bf16, int8, int4)

// The user's training settings, from which each round's plan is made.
struct Policy {
  uint64_t period_steps = 1;  // H; 0 if it is a time.
  double period_seconds = 0;
  uint32_t fragments = 1;
  uint64_t overlap = 0;
  CodecId codec_up = CodecId::fp32;
  CodecId codec_down = CodecId::fp32;
  float lr = 0;
  float momentum = 0;
};
ZEROBAND_RECORD(Policy, period_steps, period_seconds, fragments, overlap, codec_up, codec_down, lr,
                momentum)

// The rules of one round.
struct RoundPlan {
  uint32_t fragment = 0;
  uint64_t gap = 1;      // Steps from the start of the previous round to the start of this one.
  double seconds = 0;    // If not 0, each island fills this time with steps instead.
  uint64_t overlap = 0;  // Steps that are taken while the round is in flight.
  CodecId codec_up = CodecId::fp32;    // For contributions.
  CodecId codec_down = CodecId::fp32;  // For their mean.
  float lr = 0;
  float momentum = 0;
  bool operator==(const RoundPlan&) const = default;
};
ZEROBAND_RECORD(RoundPlan, fragment, gap, seconds, overlap, codec_up, codec_down, lr, momentum)

// Names a value of the anchor and momentum, and says how much work lies behind it.
struct StateVersion {
  Id id = 0;
  Id history = 0;  // Drawn at the run's first cold start.
  Id model = 0;
  uint64_t round = 0;
  uint64_t work = 0;  // Committed island-steps.
  uint64_t step = 0;
  uint32_t islands = 0;  // How many islands did the latest work,
  std::string first;     // and the first of them by name.
  uint64_t revision = 0;
  bool revising = false;
  uint64_t end = 0;  // The total of steps at which this state is the final model; else 0.
  RoundPlan plan;    // Of the next round.

  uint32_t loaded = 0;     // Of a first or revised state: see Offer.
  Id epoch = 0;            // Drawn whenever the run starts or resumes.
  uint64_t island_ms = 0;  // Within the epoch: each round's length, times the islands that worked.
  double peak = 0;         // The largest norm for each step that a round has let through.
  uint32_t settling = 0;   // Rounds to come in which a revision may explain a larger norm.
  bool operator==(const StateVersion&) const = default;
};
ZEROBAND_RECORD(StateVersion, id, history, model, round, work, step, islands, first, revision,
                revising, end, plan, loaded, epoch, island_ms, peak, settling)

// Most work wins. The order is total, and a state outranks its ancestors.
inline bool outranks(const StateVersion& a, const StateVersion& b) {
  return std::tie(a.work, a.revision, a.loaded, a.islands, b.first, a.round, a.id) >
         std::tie(b.work, b.revision, b.loaded, b.islands, a.first, b.round, b.id);
}

}  // namespace zeroband
