// The rules of each round, made from the user's policy. The coordinator makes the next plan at each
// commit, and the commit carries it to every island.
#pragma once

#include "protocol/operation.h"

namespace zeroband {

// `own` as the amendment changes it. The model keeps its fragments until a revision cuts it anew.
Policy amended(const Policy& own, const Amendment& amendment);

// The plan of the round that follows `rounds` committed ones, where no island's pace is known.
RoundPlan plan_for(const Policy& policy, uint64_t rounds);

// The plan of the round after this commit, whose state still has the plan that was in force.
RoundPlan next_plan(const Policy& policy, const Outcome& committed);

// The steps that an island takes before a timed round, at `pace` seconds a step.
uint64_t steps_to_fill(const RoundPlan& plan, double pace);

// For each parameter, its fragment. The largest go first, each to the fragment that has least.
std::vector<uint32_t> assign_fragments(std::span<const int64_t> volumes, uint32_t fragments);

}  // namespace zeroband
