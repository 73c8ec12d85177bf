#include "membership/digests.h"

#include <algorithm>
#include <map>
#include <set>

namespace zeroband {
namespace {

const Vote& vote_of(const IslandRecord* voter) { return *voter->report().vote; }

// What speaks for one digest, the strongest evidence first.
struct Support {
  size_t islands = 0;
  bool finite = false;    // Some island made a finite update from it.
  bool original = false;  // Some island has not just copied it.
  auto operator<=>(const Support&) const = default;
};

}  // namespace

DigestVerdict judge_digests(const Islands& voters) {
  // A digest that a damaged state has is wrong for the islands that have copied that state too.
  std::set<Id> void_digests{0};
  for (const IslandRecord* voter : voters) {
    if (vote_of(voter).damaged) void_digests.insert(vote_of(voter).digest);
  }
  std::map<Id, Support> supports;
  for (const IslandRecord* voter : voters) {
    if (void_digests.contains(vote_of(voter).digest)) continue;
    Support& support = supports[vote_of(voter).digest];
    support.islands += 1;
    support.finite = support.finite || vote_of(voter).finite;
    support.original = support.original || !voter->report().adopted;
  }
  const auto best =
      std::ranges::max_element(supports, {}, [](const auto& each) { return each.second; });
  DigestVerdict verdict;
  for (IslandRecord* voter : voters) {
    const Vote& vote = vote_of(voter);
    if (vote.damaged ||
        (vote.digest != 0 && (best == supports.end() || vote.digest != best->first))) {
      verdict.corrupt.push_back(voter);
    }
  }
  if (verdict.corrupt.size() == voters.size()) {
    verdict.deadlock = {
        "the outer state of " + names_of(voters) +
            " is damaged, and no island has a sound copy; restart from a checkpoint",
        Cause::diverged};
  } else if (std::ranges::count_if(
                 supports, [&](const auto& each) { return each.second == best->second; }) > 1) {
    verdict.deadlock = {"the states of " + names_of(voters) +
                            " differ, and nothing shows which is sound, so all stop and none is "
                            "overwritten. Restart from the checkpoint of one island; in ddp and "
                            "dpu modes, also see that the script changes the weights alike on all",
                        Cause::diverged};
  }
  return verdict;
}

}  // namespace zeroband
