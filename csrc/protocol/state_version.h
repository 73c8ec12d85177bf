// What names a state of the run, and the rules of the round that starts from it.
#pragma once

#include <string>
#include <tuple>

#include "base/record.h"
#include "base/types.h"
#include "protocol/plan.h"

namespace zeroband {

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
  Tuning tuning;
  uint32_t probes = 0;  // Each gives the same values a new id.
  Amendment amendment;  // The one that `plan` follows.
  // The order to stop that is being carried out, and the rounds still to be held for it. After
  // those all islands have the same weights, and stand still until it is completed or withdrawn.
  Id stop = 0;
  uint32_t stop_rounds = 0;
  bool operator==(const StateVersion&) const = default;
};
ZEROBAND_RECORD(StateVersion, id, history, model, round, work, step, islands, first, revision,
                revising, end, plan, loaded, epoch, island_ms, peak, settling, tuning, probes,
                amendment, stop, stop_rounds)

// Most work wins. The order is total, and a state outranks its ancestors.
inline bool outranks(const StateVersion& a, const StateVersion& b) {
  return std::tie(a.work, a.revision, a.loaded, a.islands, b.first, a.round, a.probes, a.id) >
         std::tie(b.work, b.revision, b.loaded, b.islands, a.first, b.round, b.probes, b.id);
}

}  // namespace zeroband
