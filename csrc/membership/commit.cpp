#include "membership/commit.h"

#include <map>

#include "diloco/outer_rule.h"
#include "diloco/plan.h"
#include "diloco/tuned_plan.h"
#include "membership/outliers.h"
#include "membership/steering.h"

namespace zeroband {
namespace {

// agrees(report, the first participant's report) holds for every participant.
template <class Agrees>
bool all_participants(const Roster& roster, Agrees agrees) {
  const Report* first = nullptr;
  for (const IslandRecord& island : roster.islands) {
    if (!island.view.taking_part) continue;
    if (first == nullptr) first = &island.report();
    if (!agrees(island.report(), *first)) return false;
  }
  return first != nullptr;
}

Contributor contributor_of(const IslandRecord& voter, const Operation& operation,
                           const std::optional<Vote>& vote) {
  return {.id = voter.profile.id,
          .name = voter.name(),
          .ranks = static_cast<uint32_t>(voter.profile.addresses.size()),
          .weight = operation.weight,
          .norm = vote ? vote->norm : 0,
          .note = operation.note,
          .total = operation.total,
          .closing = operation.closing,
          .pace = operation.pace,
          .own_steps = operation.own_steps,
          .joined_at = operation.joined_at,
          .syncs = operation.syncs,
          .adopted = voter.report().adopted};
}

double seconds_in(Time time) { return std::chrono::duration<double>(time).count(); }

// Either report may have been held up on its way, so the one that says the earlier time is right.
Time arrival_of(const IslandRecord& voter) {
  return std::min(voter.operation_since, voter.voted_at - Time(voter.report().vote->age_ms));
}

Time round_trip_of(const IslandRecord& voter) {
  return voter.round_trips.empty() ? Time(0) : std::ranges::min(voter.round_trips);
}

// Also notes in the outcome how late each voter came.
RoundFacts facts_of(const Roster& roster, const Islands& voters, Outcome& outcome) {
  RoundFacts facts;
  // An island that comes with a download comes whenever that is done.
  const auto keeps_time = [](const IslandRecord* voter) { return !voter->report().adopted; };
  Time first = Time::max();
  Time began = roster.attempt_since;
  Time voted{};
  for (const IslandRecord* voter : voters) {
    facts.reports.push_back(&voter->report());
    if (keeps_time(voter)) first = std::min(first, arrival_of(*voter));
    // A transfer may begin at a far island and end at a near one, so times are taken as of sending.
    const Time on_its_way = round_trip_of(*voter) / 2;
    began = std::max(began, arrival_of(*voter) - on_its_way);
    voted = std::max(voted, voter->voted_at - on_its_way);
    facts.round_trip = std::max(facts.round_trip, seconds_in(round_trip_of(*voter)));
  }
  facts.transfer = std::max(seconds_in(voted - began), 1e-3);
  for (size_t i = 0; i < voters.size(); ++i) {
    if (keeps_time(voters[i])) {
      outcome.contributors[i].late = seconds_in(arrival_of(*voters[i]) - first);
    }
  }
  for (const IslandRecord& island : roster.islands) {
    const bool fetches = island.report().operation && (island.view.behind || !keeps_time(&island));
    facts.shared_links = facts.shared_links || fetches || island.view.exports;
    facts.exported = facts.exported || island.view.exports;
    if (!island.view.taking_part) {
      facts.away += island.excused_until ? 1 : 0;
    } else if (!keeps_time(&island) && island.report().operation->own_steps > 0) {
      facts.returned += 1;
    }
  }
  return facts;
}

void note_agreement(Roster& roster, const Islands& voters, const Outcome& outcome) {
  std::vector<Sums> sums;
  sums.reserve(voters.size());
  for (const IslandRecord* voter : voters) sums.push_back(voter->report().vote.value().sums);
  if (const auto agreement = agreement_of(outcome.contributors, sums)) roster.agreement = agreement;
}

// Adds a round that moved the weights to the state.
void count_round(const Islands& voters, Time length, Outcome& outcome) {
  StateVersion& state = outcome.state;
  const bool tuned = outcome.plan.has_value();
  std::vector<std::string> workers;
  uint64_t step = state.step;
  uint64_t end = 0;
  for (const IslandRecord* voter : voters) {
    const Operation& operation = *voter->report().operation;
    if (operation.closing == 1 && (!tuned || outcome.complete))
      end = std::max(end, operation.total);
    if (round_weight(*voter) == 0 || operation.steps == 0) continue;
    state.work += operation.steps;
    const uint64_t limit =
        is_waited_for(outcome, operation.script_step()) ? operation.script_step() : UINT64_MAX;
    step =
        std::max(step, tuned ? std::min(operation.position, limit) : state.step + operation.steps);
    workers.push_back(voter->name());
  }
  state.round += 1;
  state.peak = peak_after(voters, state);
  state.settling -= std::min(state.settling, 1U);
  // Islands that have stood still for longer than the round timeout were not at work.
  state.island_ms += workers.size() * std::min(length, voters.front()->round_timeout()).count();
  state.step = step;
  // A round without work leaves a final model final.
  if (end != 0 || !workers.empty()) state.end = end;
  if (workers.empty()) return;
  state.islands = static_cast<uint32_t>(workers.size());
  state.first = std::ranges::min(workers);
}

}  // namespace

bool all_voted(const Roster& roster, const View& view) {
  const Id ballot = view.ballot();
  return all_participants(roster, [&](const Report& own, const Report& first) {
    return own.vote && own.vote->ballot == ballot && own.operation &&
           own.operation->kind != OpKind::join && own.operation->kind == first.operation->kind;
  });
}

bool all_voted_on_concurrent_call(const Roster& roster, const View& view) {
  const Id ballot = view.concurrent_ballot();
  return all_participants(roster, [&](const Report& own, const Report& first) {
    // An island that was away for some calls is at an earlier one than the others.
    return own.call && own.call->vote && own.call->vote->ballot == ballot &&
           own.calls_beside == first.calls_beside &&
           own.call->operation.signature == first.call->operation.signature;
  });
}

Reason call_mismatch(const Islands& voters) {
  const auto calls = [](const IslandRecord* voter) { return voter->pending(OpKind::call); };
  if (!std::ranges::all_of(voters, calls)) return {};
  const auto signature_of = [](const IslandRecord* voter) -> const std::string& {
    return voter->report().operation->signature;
  };
  const auto other = std::ranges::find_if(voters, [&](const IslandRecord* voter) {
    return signature_of(voter) != signature_of(voters.front());
  });
  if (other == voters.end()) return {};
  return {"islands made different calls: " + voters.front()->name() + " " +
          signature_of(voters.front()) + ", but " + (*other)->name() + " " + signature_of(*other)};
}

Outcome round_outcome(Roster& roster, Id ballot, Time now) {
  const Islands voters = roster.participants();
  const std::optional<Offer>& offer = voters.front()->offer;
  const bool revises = std::ranges::any_of(
      voters, [](const IslandRecord* voter) { return voter->report().operation->revises; });
  Outcome outcome{.ballot = ballot, .state = roster.state};
  for (const IslandRecord* voter : voters) {
    Contributor& added = outcome.contributors.emplace_back(
        contributor_of(*voter, *voter->report().operation, voter->report().vote));
    added.weight = revises ? 0 : round_weight(*voter);
    added.scale = voter->view.scale;
    outcome.calls_beside = std::max(outcome.calls_beside, voter->report().calls_beside);
  }
  outcome.state.id = ballot;
  if (revises) {
    outcome.state.revision += 1;
    outcome.state.revising = true;
    // A thawed layer's first update may have one step behind it, so only the second is typical.
    if (offer) {
      const Policy& policy = offer->policy;
      outcome.state.settling =
          2 * (policy.tuned ? roster.state.tuning.choice.rounds : policy.fragments);
    }
    return outcome;
  }
  note_agreement(roster, voters, outcome);
  if (!offer || !offer->policy.tuned) {
    count_round(voters, now - roster.state_since, outcome);
    if (!offer) return outcome;
    carry_out_orders(roster, offer->policy, outcome);
    outcome.state.plan = next_plan(amended(offer->policy, outcome.state.amendment), outcome);
    return outcome;
  }
  const RoundFacts facts = facts_of(roster, voters, outcome);
  judge_round(amended(offer->policy, outcome.state.amendment), facts, outcome);
  if (outcome.is_probe()) {
    outcome.state.probes += 1;
  } else {
    count_round(voters, now - roster.state_since, outcome);
    carry_out_orders(roster, offer->policy, outcome);
  }
  const Policy policy = amended(offer->policy, outcome.state.amendment);
  std::string news = plan_next_round(offer->model, policy, facts, roster.samples, outcome);
  if (!news.empty()) roster.log(EventKind::tuned, std::move(news));
  return outcome;
}

Outcome call_outcome(const Islands& voters, const StateVersion& state, Id ballot) {
  Outcome outcome{.ballot = ballot, .error = call_mismatch(voters), .state = state};
  for (const IslandRecord* voter : voters) {
    const Report& report = voter->report();
    outcome.contributors.push_back(contributor_of(*voter, *report.operation, report.vote));
  }
  return outcome;
}

Outcome concurrent_call_outcome(const Islands& voters, const StateVersion& state, Id ballot) {
  Outcome outcome{.ballot = ballot, .state = state};
  for (const IslandRecord* voter : voters) {
    const ConcurrentCall& call = *voter->report().call;
    outcome.contributors.push_back(contributor_of(*voter, call.operation, call.vote));
  }
  return outcome;
}

}  // namespace zeroband
