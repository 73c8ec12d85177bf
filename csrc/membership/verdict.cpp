// What the votes on an operation amount to.
#include <map>

#include "membership/group.h"

namespace zeroband {
namespace {

constexpr double kOutlierRatio = 10;  // Of the median norm for each step.
constexpr size_t kFewestForMedian = 3;

uint64_t weight_of(const Seat& seat) {
  return seat.place.scale == 0 ? 0 : seat.report.operation->weight;
}

double norm_per_step(const Seat* seat) {
  return seat->report.vote->norm / static_cast<double>(weight_of(*seat));
}

}  // namespace

std::string call_mismatch(const std::vector<Seat*>& participants) {
  if (!std::ranges::all_of(participants, [](Seat* seat) { return seat->pending(OpKind::call); })) {
    return "";
  }
  const Seat& first = *participants.front();
  for (const Seat* seat : participants) {
    if (seat->report.operation->signature != first.report.operation->signature) {
      return "islands made different calls: " + first.name() + " " +
             first.report.operation->signature + ", but " + seat->name() + " " +
             seat->report.operation->signature;
    }
  }
  return "";
}

std::vector<Seat*> digest_minority(const std::vector<Seat*>& voters) {
  std::map<Id, size_t> counts;
  for (const Seat* seat : voters) {
    if (seat->report.vote->digest != 0) ++counts[seat->report.vote->digest];
  }
  const Id majority = std::ranges::max(voters, {}, [&](const Seat* seat) {
                        return counts[seat->report.vote->digest];
                      })->report.vote->digest;
  std::vector<Seat*> minority = voters;
  std::erase_if(minority, [&](const Seat* seat) {
    return seat->report.vote->digest == majority || seat->report.vote->digest == 0;
  });
  return minority;
}

bool rescale(const std::vector<Seat*>& voters, std::vector<std::string>& reasons) {
  bool changed = false;
  std::vector<Seat*> counted;
  for (Seat* seat : voters) {
    if (weight_of(*seat) == 0) continue;
    if (seat->report.vote->finite) {
      counted.push_back(seat);
    } else {
      seat->place.scale = 0;
      changed = true;
      reasons.push_back(seat->name() + " sent a non-finite update, which is left out");
    }
  }
  if (counted.size() < kFewestForMedian) return changed;
  std::ranges::sort(counted, {}, norm_per_step);
  const double median = norm_per_step(counted[counted.size() / 2]);
  for (Seat* seat : counted) {
    const double ratio = median > 0 ? norm_per_step(seat) / median : 0;
    if (ratio > kOutlierRatio && seat->place.scale == 1) {
      seat->place.scale = 1 / ratio;
      changed = true;
      reasons.push_back(seat->name() + " sent an update " +
                        std::to_string(static_cast<uint64_t>(std::min(ratio, 1e18))) +
                        " times the median norm, which is clipped to the median");
    }
  }
  return changed;
}

Outcome conclude(const std::vector<Seat*>& voters, const Lineage& before, Id ballot) {
  Outcome outcome{.ballot = ballot, .state = before};
  const bool revises =
      std::ranges::any_of(voters, [](const Seat* seat) { return seat->report.operation->revises; });
  std::vector<std::string> workers;
  uint64_t most_steps = 0;
  uint64_t end = 0;
  for (const Seat* seat : voters) {
    const Operation& operation = *seat->report.operation;
    const uint64_t weight = revises ? 0 : weight_of(*seat);
    outcome.contributors.push_back(
        {seat->profile.id, seat->name(), static_cast<uint32_t>(seat->profile.addresses.size()),
         weight, seat->place.scale, seat->report.vote ? seat->report.vote->norm : 0,
         operation.note});
    if (operation.last) end = std::max(end, operation.total);
    if (weight > 0 && operation.steps > 0) {
      outcome.state.work += operation.steps;
      most_steps = std::max(most_steps, operation.steps);
      workers.push_back(seat->name());
    }
  }
  if (revises) {
    outcome.state.id = ballot;
    outcome.state.revision += 1;
    outcome.state.revising = true;
  } else if (voters.front()->pending(OpKind::round)) {
    outcome.state.id = ballot;
    outcome.state.round += 1;
    outcome.state.step += most_steps;
    if (end != 0 || !workers.empty()) outcome.state.end = end;
  }
  if (!workers.empty()) {
    outcome.state.islands = static_cast<uint32_t>(workers.size());
    outcome.state.first = std::ranges::min(workers);
  }
  return outcome;
}

}  // namespace zeroband
