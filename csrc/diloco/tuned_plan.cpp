#include "diloco/tuned_plan.h"

#include <cmath>
#include <numeric>

#include "diloco/outer_rule.h"
#include "diloco/plan.h"
#include "diloco/tuner.h"

namespace zeroband {
namespace {

// The first probe is small, and finds the connections cold. If it suggests a slow link, a second
// one follows, as large as the first shows to be cheap.
constexpr uint32_t kFirstProbe = 32;
constexpr double kLargestProbe = 4;
constexpr double kProbeSeconds = 0.5;
constexpr double kTrustedTransfer = 0.25;
// Seconds. Leaving an island out ends the starting plan, and the first steps are often uneven.
constexpr double kFirstGrace = 5;
constexpr double kStartingGrace = 2;
constexpr double kLeastGrace = 0.5;
constexpr double kGraceShareOfPeriod = 0.25;
constexpr double kWeightOfLatestWait = 0.25;
constexpr size_t kFewestLinkSamples = 4;
constexpr size_t kFewestHostSamples = 13;
constexpr size_t kMostHostSamples = 128;
// An island that gets no result trains on for this many periods. Further steps would be wasted.
constexpr uint64_t kPeriodsOfOverlap = 4;
// An island takes a step fewer only if it would otherwise be later than this part of a step.
constexpr double kLateness = 0.75;

void add_sample(std::vector<double>& samples, double sample, size_t most) {
  samples.push_back(sample);
  while (samples.size() > most) samples.erase(samples.begin());
}

// The sample that has this part of the others below it.
double quantile_of(std::vector<double> samples, double part) {
  std::ranges::sort(samples);
  return samples.at(static_cast<size_t>(part * static_cast<double>(samples.size() - 1)));
}

bool is_finer(const Choice& a, const Choice& b) {
  return bytes_per_value(a.codec_up) > bytes_per_value(b.codec_up);
}

template <class Predicate>
bool any_operation(const RoundFacts& facts, Predicate chosen) {
  return std::ranges::any_of(
      facts.reports, [&](const Report* each) { return std::invoke(chosen, *each->operation); });
}

// The values that come before each of the model's fragments, and then all of them.
std::vector<double> offsets_of(const Model& model, uint32_t fragments) {
  std::vector<double> offsets(size_t{fragments} + 1);
  for (const Parameter& each : model.parameters) {
    if (each.fragment >= fragments) continue;
    offsets[each.fragment + 1] +=
        std::accumulate(each.shape.begin(), each.shape.end(), 1.0, std::multiplies());
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

// Where a round that begins at `first` ends, if `rounds` about equal ones cover the model.
uint32_t end_of_round(std::span<const double> offsets, uint32_t first, uint32_t rounds) {
  const auto fragments = static_cast<uint32_t>(offsets.size() - 1);
  const auto round_of = [&](uint32_t fragment) {
    const double middle = (offsets[fragment] + offsets[fragment + 1]) / 2;
    return std::min(std::floor(middle / offsets.back() * rounds), rounds - 1.0);
  };
  uint32_t end = first + 1;
  while (end < fragments && (round_of(end) == round_of(first) || offsets[end] == offsets.back())) {
    ++end;
  }
  return end;
}

class Planner {
 public:
  Planner(const Model& model, const Policy& policy, const RoundFacts& facts, Samples& samples,
          Outcome& outcome)
      : policy_(policy),
        facts_(facts),
        samples_(samples),
        outcome_(outcome),
        last_(outcome.plan.value()),
        tuning_(outcome.state.tuning),
        offsets_(offsets_of(model, policy_.fragments)) {
    measured_ = {.values = offsets_.back(),
                 .islands = std::max(voters() + facts.away, 2U),
                 .most_rounds = static_cast<uint32_t>(model.parameters.size()),
                 .round_trip = facts.round_trip,
                 .in_lockstep = any_operation(facts, &Operation::in_lockstep)};
    for (const Contributor& each : outcome.contributors) {
      if (each.pace <= 0) continue;
      measured_.pace = measured_.pace == 0 ? each.pace : std::min(measured_.pace, each.pace);
      measured_.slowest_pace = std::max(measured_.slowest_pace, each.pace);
      measured_.total_steps = std::max(measured_.total_steps, each.total);
    }
  }

  std::string run() {
    const Choice before = tuning_.choice;
    const bool was_tuned = tuning_.adapted;
    uint32_t probe = 0;
    const bool measures = !tuning_.pinned && measured_.pace > 0;
    if (measures) take_samples();
    if (tuning_.outdated && (measures || !was_tuned)) {
      follow_new_policy();
    } else if (measures) {
      if (was_tuned) {
        retune(before, "");
      } else if (policy_.period_steps == 0) {
        retune(std::nullopt, "H is a time");
      } else if (last_.probe != 0) {
        probe = judge_probe();
      } else {
        judge_waits();
      }
    }
    outcome_.state.plan = next_plan(probe);
    if (was_tuned == tuning_.adapted && tuning_.choice == before) return "";
    return "new plan: " + describe(tuning_.choice) + "; " + tuning_.reason;
  }

 private:
  [[nodiscard]] uint32_t voters() const { return static_cast<uint32_t>(facts_.reports.size()); }
  [[nodiscard]] bool gathers() const { return any_operation(facts_, &Operation::gathers); }
  [[nodiscard]] double period_seconds() const {
    return static_cast<double>(tuning_.choice.period) * measured_.pace;
  }
  // They cover a period, because its fragments may differ in size.
  [[nodiscard]] size_t link_samples() const {
    return std::max<size_t>(kFewestLinkSamples, tuning_.choice.rounds);
  }
  [[nodiscard]] double sending_time() const {
    return std::max(facts_.transfer - least_transfer(facts_.round_trip, voters()),
                    facts_.transfer / 4);
  }
  // What the starting plan's overlap, if the user has given one, leaves of a period's wait.
  [[nodiscard]] double left_of(double wait) const {
    const auto hidden = static_cast<double>(tuning_.choice.overlap * tuning_.choice.rounds);
    return std::max(0.0, wait - (hidden * measured_.pace));
  }

  void take_samples() {
    const auto values = static_cast<double>(facts_.reports.front()->vote->sums.values);
    const bool all_send = last_.probe != 0 ||
                          std::ranges::count(outcome_.contributors, 0U, &Contributor::weight) == 0;
    // A far smaller round than usual is mostly latency.
    const bool large = last_.probe != 0 || 4 * values * tuning_.choice.rounds >= measured_.values;
    if (last_.probe != 0) samples_.seconds_per_byte.clear();  // They are of another model or start.
    double probed = 0;
    if (voters() > 1 && values > 0 && all_send && large && !facts_.shared_links) {
      const double bytes = values * wire_bytes(last_.codec_up, last_.codec_down, voters());
      if (last_.probe != 0) {
        probed = sending_time() / bytes;
      } else {
        add_sample(samples_.seconds_per_byte, sending_time() / bytes, link_samples());
      }
    }
    // No round beats its link, so the fastest tells most about it.
    const std::vector<double>& samples = samples_.seconds_per_byte;
    measured_.seconds_per_byte = samples.empty() ? probed : std::ranges::min(samples);
    if (!tuning_.adapted) samples_.host_seconds.clear();
    if (!tuning_.adapted || gathers()) return;
    double host = 0;
    for (const Report* each : facts_.reports) host = std::max(host, each->operation->host_seconds);
    add_sample(samples_.host_seconds, host * tuning_.choice.rounds, kMostHostSamples);
    if (samples_.host_seconds.size() >= kFewestHostSamples) {
      // A disturbance only ever makes a time longer.
      measured_.host_seconds = quantile_of(samples_.host_seconds, 0.25);
    }
  }

  void follow_new_policy() {
    tuning_.outdated = false;
    const std::string why = "the settings have changed";
    if (tuning_.adapted || (policy_.period_steps == 0 && !tuning_.pinned && measured_.pace > 0)) {
      return retune(std::nullopt, why);
    }
    tuning_.choice = starting_choice(policy_);
    tuning_.reason = why;
  }

  // Returns the next probe, if there is to be one.
  uint32_t judge_probe() {
    if (gathers()) return 0;  // The script waits anyway, and may send nothing after this round.
    const double wait = left_of(round_seconds(tuning_.choice, measured_));
    if (measured_.seconds_per_byte == 0 || wait <= tolerated_wait(period_seconds())) return 0;
    if (last_.probe == kFirstProbe) {
      const double stride = kFirstProbe * sending_time() / kProbeSeconds;
      return static_cast<uint32_t>(std::clamp(stride, kLargestProbe, kFirstProbe - 1.0));
    }
    if (facts_.transfer + facts_.round_trip >= kTrustedTransfer) {
      retune(std::nullopt, "the link is too slow to wait for");
    }
    return 0;
  }

  void judge_waits() {
    if (facts_.away > 0) return retune(std::nullopt, "an island was late");
    if (voters() < 2 || gathers() || facts_.exported) return;
    double spread = 0;
    for (const Contributor& each : outcome_.contributors) spread = std::max(spread, each.late);
    if (outcome_.state.round == 1) {  // What only the start has caused will not come again.
      const double each_step = measured_.slowest_pace - measured_.pace;
      spread = std::min(spread, each_step * static_cast<double>(last_.gap));
    }
    const double wait =
        left_of((spread + facts_.transfer + facts_.round_trip) * tuning_.choice.rounds);
    tuning_.waited += kWeightOfLatestWait * (wait - tuning_.waited);
    if (tuning_.waited <= tolerated_wait(period_seconds())) return;
    retune(std::nullopt, spread > facts_.transfer + facts_.round_trip
                             ? "islands wait for each other"
                             : "the link is too slow to wait for");
  }

  void retune(const std::optional<Choice>& current, const std::string& why) {
    // A choice is judged only by a whole set of samples from under it, or it would follow noise.
    const bool known = samples_.seconds_per_byte.size() >= link_samples() &&
                       outcome_.state.round >= tuning_.chosen_at + link_samples();
    if (current && !known && current->own_pace != measured_.in_lockstep) return;
    Choice choice = choose(policy_, measured_, current);
    if (current && known && choice != current && choice.own_pace == current->own_pace) {
      // One lucky round must not cause a change that the next period would take back.
      Measured median = measured_;
      median.seconds_per_byte = quantile_of(samples_.seconds_per_byte, 0.5);
      const Choice usual = choose(policy_, median, current);
      if (usual == current || (is_finer(*current, usual) && is_finer(choice, *current))) return;
      if (!is_finer(*current, usual)) {
        choice = usual;
        measured_ = median;
      }
    }
    if (choice == current) return;
    tuning_.choice = choice;
    tuning_.adapted = true;
    tuning_.chosen_at = outcome_.state.round;
    tuning_.reason = (why.empty() ? "" : why + ": ") + describe(measured_);
  }

  // Steps from the last round's start. They are in proportion to its values, and so to its time.
  [[nodiscard]] uint64_t gap() const {
    const Choice& choice = tuning_.choice;
    if (choice.period == 0) return last_.gap;
    const uint32_t end = std::min(last_.fragment + last_.span, policy_.fragments);
    if (last_.span == policy_.fragments)
      return std::max<uint64_t>(choice.period / choice.rounds, 1);
    const auto steps_by = [&](uint32_t fragment) {
      const double part = policy_.given.fragments
                              ? static_cast<double>(fragment) / policy_.fragments
                              : offsets_[std::min(fragment, end)] / offsets_.back();
      return static_cast<uint64_t>(std::llround(part * static_cast<double>(choice.period)));
    };
    return std::max<uint64_t>(steps_by(end) - steps_by(last_.fragment), 1);
  }

  [[nodiscard]] RoundPlan next_plan(uint32_t probe) const {
    const Choice& choice = tuning_.choice;
    RoundPlan plan{.gap = last_.probe != 0 ? last_.gap : gap(),
                   .overlap = choice.overlap,
                   .codec_up = choice.codec_up,
                   .codec_down = choice.codec_down,
                   .lr = tuning_.pinned ? policy_.lr : last_.lr,
                   .momentum = tuning_.pinned ? policy_.momentum : last_.momentum,
                   .span = policy_.fragments,
                   .feedback = !tuning_.pinned && (choice.codec_up == CodecId::int4 ||
                                                   choice.codec_up == CodecId::int2),
                   .probe = probe};
    if (gathers() && !outcome_.complete) {
      if (last_.span == plan.span && choice.period != 0) plan.gap = choice.period;
    } else if (probe == 0 && offsets_.back() > 0) {
      const uint32_t next = last_.fragment + last_.span;
      plan.fragment = next < policy_.fragments && choice.rounds > 1 ? next : 0;
      const uint32_t end = policy_.given.fragments
                               ? plan.fragment + 1
                               : end_of_round(offsets_, plan.fragment, choice.rounds);
      plan.span = end - plan.fragment;
    }
    if (tuning_.pinned || measured_.in_lockstep) return plan;
    const double least = choice.own_pace ? kLeastGrace : kStartingGrace;
    plan.grace = last_.probe != 0 && !choice.own_pace
                     ? last_.grace
                     : std::max(least, kGraceShareOfPeriod * period_seconds());
    if (!choice.own_pace) return plan;
    plan.seconds = static_cast<double>(plan.gap) * measured_.pace;
    if (!policy_.given.overlap) {
      plan.most_overlap = kPeriodsOfOverlap * std::max(choice.period, choice.overlap);
    }
    return plan;
  }

  const Policy& policy_;
  const RoundFacts& facts_;
  Samples& samples_;
  Outcome& outcome_;
  const RoundPlan last_;
  Tuning& tuning_;
  std::vector<double> offsets_;
  Measured measured_;
};

// A sync() waits for each other island's, until that is plainly not coming: the script has passed
// this one's step, and the run has gone on for a period.
bool is_complete(const Policy& policy, const RoundFacts& facts, const StateVersion& state) {
  if (state.plan.probe != 0 || state.plan.span != policy.fragments) return false;
  if (facts.away + facts.returned > 0) return false;
  if (!state.tuning.choice.own_pace) return true;
  const auto is_past = [&](const Operation& waiting, const Operation& other) {
    return waiting.synced_at && other.script_step() > waiting.script_step() &&
           other.position > *waiting.synced_at + state.tuning.choice.period;
  };
  return std::ranges::all_of(facts.reports, [&](const Report* other) {
    return other->adopted || other->operation->gathers() ||
           !any_operation(facts, [&](const Operation& each) {
             return each.syncs && !is_past(each, *other->operation);
           });
  });
}

// An island that came late takes fewer steps, so that all come to the next round together.
uint64_t own_gap(const RoundPlan& plan, double pace, double late) {
  if (plan.seconds == 0 || pace <= 0) return plan.gap;
  const double seconds = plan.seconds - (plan.most_overlap != 0 ? late : 0);
  const double steps = std::floor((seconds / pace) + kLateness);
  return static_cast<uint64_t>(std::fmax(std::fmin(steps, static_cast<double>(plan.gap)), 1));
}

}  // namespace

void start_tuning(const Policy& policy, StateVersion& state) {
  const bool pinned = state.tuning.pinned && !policy.given.tune;
  state.tuning = {.pinned = pinned, .choice = starting_choice(policy)};
  Policy whole = policy;
  whole.fragments = state.tuning.choice.rounds;
  RoundPlan& plan = state.plan = plan_for(whole, 0);
  if (!pinned) {
    const OuterRates rates = outer_rates(policy, 1, 0);
    plan.lr = rates.lr;
    plan.momentum = rates.momentum;
    plan.probe = kFirstProbe;
    plan.grace = kFirstGrace;
  }
  plan.span = policy.fragments;
}

void judge_round(const Policy& policy, const RoundFacts& facts, Outcome& outcome) {
  const StateVersion& state = outcome.state;
  RoundPlan& plan = outcome.plan.emplace(state.plan);
  outcome.complete = is_complete(policy, facts, state);
  if (state.tuning.pinned || !outcome.has_weight()) return;
  std::vector<Sums> sums;
  sums.reserve(facts.reports.size());
  for (const Report* each : facts.reports) sums.push_back(each->vote->sums);
  const uint64_t period = std::max(state.tuning.choice.period, plan.gap);
  const OuterRates rates = outer_rates(
      policy, gain_of(outcome.contributors, sums),
      static_cast<double>(state.step) / static_cast<double>(std::max<uint64_t>(period, 1)));
  plan.lr = rates.lr;
  plan.momentum = rates.momentum;
}

std::string plan_next_round(const Model& model, const Policy& policy, const RoundFacts& facts,
                            Samples& samples, Outcome& outcome) {
  return Planner(model, policy, facts, samples, outcome).run();
}

bool is_waited_for(const Outcome& outcome, uint64_t script_step) {
  return outcome.plan && outcome.plan->seconds != 0 &&
         std::ranges::any_of(outcome.contributors, [&](const Contributor& each) {
           return each.syncs && script_step <= each.joined_at + each.own_steps;
         });
}

uint64_t gap_after(const Outcome& outcome, Id island) {
  const RoundPlan& plan = outcome.state.plan;
  const Contributor* own = outcome.find(island);
  if (own == nullptr) return plan.gap;
  if (!outcome.plan) return own_gap(plan, own->pace, own->late);
  if (outcome.plan->seconds == 0 || plan.seconds != 0) {
    // After a round that all have waited for, none is behind.
    const bool waited = outcome.plan->most_overlap == 0 || (outcome.complete && own->syncs);
    return own_gap(plan, own->pace, waited ? 0 : own->late);
  }
  // The islands are to be in step from now, so each first makes up the steps that it lacks.
  uint64_t furthest = 0;
  for (const Contributor& each : outcome.contributors) {
    furthest = std::max(furthest, each.joined_at + each.own_steps);
  }
  return plan.gap + furthest - own->joined_at - own->own_steps;
}

// The others count from the round's start, and it from the end.
uint64_t gap_after_catching_up(const Outcome& outcome, Id island) {
  const RoundPlan& plan = outcome.state.plan;
  if (outcome.is_probe()) return 1;
  const Contributor* own = outcome.find(island);
  const auto gap = static_cast<double>(plan.gap);
  const double pace = own == nullptr || own->pace == 0 ? plan.seconds / gap : own->pace;
  return own_gap(plan, pace, plan.seconds * static_cast<double>(plan.overlap) / gap);
}

}  // namespace zeroband
