#include "diloco/tuner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace zeroband {
namespace {

constexpr double kToleratedShare = 0.01;
constexpr double kToleratedSeconds = 0.25;
// The most steps that a fragment's bytes should take, and the fewest that are worth a round. Six
// steps of overlap cost more loss than two bits do, and four hardly any.
constexpr double kStepsPerTransfer = 4;
constexpr double kFewestStepsPerTransfer = 1.5;
constexpr uint32_t kMostRounds = 8;
// The part of a period that rounds may fill before the codec changes: to a coarser one, and back.
constexpr double kMostBusy = 0.9;
constexpr double kMostBusyToRefine = 0.7;
// Where bytes are what limits the run, a round's bytes should take this many times its latency.
constexpr double kTransferOverLatency = 3;
// A fixed overlap is waited for if it is too short, so it has room to spare.
constexpr double kFixedOverlapMargin = 1.25;
// The host's cost lengthens the period at most this much, and leaves the run this many periods.
constexpr double kMostStretchForHost = 2;
constexpr double kFewestPeriods = 40;
// Figures within these factors of the current ones change nothing.
constexpr double kSameRounds = 1.6;
constexpr double kSamePeriod = 1.25;
constexpr double kSameOverlap = 2;
constexpr double kLargestCount = 1e9;

struct Codecs {
  CodecId up;
  CodecId down;
};
// The mean has no error feedback, so it never has fewer than 4 bits.
constexpr std::array<Codecs, 3> kCodecs{{{CodecId::int8, CodecId::int8},
                                         {CodecId::int4, CodecId::int4},
                                         {CodecId::int2, CodecId::int4}}};

uint64_t whole(double steps) {
  return static_cast<uint64_t>(std::fmin(std::fmax(std::ceil(steps), 1), kLargestCount));
}

bool is_near(double a, double b, double factor) { return a <= factor * b && b <= factor * a; }

// What rounds would cost in steps of the fastest island.
class Costs {
 public:
  Costs(const Policy& policy, const Measured& measured) : policy_(policy), measured_(measured) {}

  [[nodiscard]] double transfer(Codecs codecs) const {
    return measured_.values * wire_bytes(codecs.up, codecs.down, measured_.islands) *
           measured_.seconds_per_byte / measured_.pace;
  }
  // A round also takes a vote, and lands only at the end of a step.
  [[nodiscard]] double latency() const {
    return (least_transfer(measured_.round_trip, measured_.islands) + measured_.round_trip +
            (measured_.slowest_pace / 2)) /
           measured_.pace;
  }
  [[nodiscard]] double busy(Codecs codecs, uint32_t rounds) const {
    return transfer(codecs) + (rounds * latency());
  }
  // Enough rounds for each to send for about `steps`, within what the settings allow.
  [[nodiscard]] uint32_t rounds(Codecs codecs, double steps, double period) const {
    if (policy_.given.fragments) return policy_.fragments;
    const auto most =
        std::min<uint64_t>({kMostRounds, measured_.most_rounds,
                            whole(std::floor(period / static_cast<double>(policy_.overlap + 1)))});
    return static_cast<uint32_t>(std::min(whole(transfer(codecs) / steps), most));
  }

 private:
  const Policy& policy_;
  const Measured& measured_;
};

// The steps that a fragment's bytes should take.
double wanted_transfer(const Policy& policy, double latency) {
  if (!policy.given.overlap) return std::max(kStepsPerTransfer, latency);
  if (policy.overlap == 0) return kLargestCount;  // Blocking rounds gain nothing from being small.
  const double hidden = static_cast<double>(policy.overlap) / kFixedOverlapMargin;
  return std::max(hidden - latency, latency);
}

// H, before the link has had its say.
double wanted_period(const Policy& policy, const Measured& measured) {
  if (policy.period_steps == 0) return policy.period_seconds / measured.pace;
  const auto usual = static_cast<double>(policy.period_steps);
  if (policy.given.period) return usual;
  double most = kMostStretchForHost * usual;
  if (measured.total_steps != 0) {
    most = std::min(most, static_cast<double>(measured.total_steps) / kFewestPeriods);
  }
  return std::max(usual, std::min(most, measured.host_seconds / (kToleratedShare * measured.pace)));
}

std::string rounded(double value) {
  std::ostringstream text;
  text << std::fixed << std::setprecision((value < 1 ? 1 : 0) + (value < 10 ? 1 : 0)) << value;
  return text.str();
}

}  // namespace

double wire_bytes(CodecId up, CodecId down, uint32_t islands) {
  if (islands <= 2) return bytes_per_value(up);
  return (bytes_per_value(up) + bytes_per_value(down)) * (islands - 1) / islands;
}

double least_transfer(double round_trip, uint32_t islands) {
  return islands <= 2 ? round_trip / 2 : round_trip;
}

double round_seconds(const Choice& choice, const Measured& measured) {
  return (measured.values * wire_bytes(choice.codec_up, choice.codec_down, measured.islands) *
          measured.seconds_per_byte) +
         least_transfer(measured.round_trip, measured.islands) + measured.round_trip;
}

double tolerated_wait(double period_seconds) {
  return std::max(kToleratedSeconds, kToleratedShare * period_seconds);
}

Choice starting_choice(const Policy& policy) {
  return {.period = policy.period_steps,
          .rounds = policy.given.fragments ? policy.fragments : 1,
          .overlap = policy.overlap,
          .codec_up = policy.codec_up,
          .codec_down = policy.codec_down};
}

Choice choose(const Policy& policy, const Measured& measured,
              const std::optional<Choice>& current) {
  if (measured.pace <= 0) return current.value_or(starting_choice(policy));
  const Costs costs(policy, measured);
  const double latency = costs.latency();
  double period = wanted_period(policy, measured);
  double steps_per_transfer = wanted_transfer(policy, latency);

  const std::array given{Codecs{policy.codec_up, policy.codec_down}};
  const auto allowed = policy.given.codec ? std::span<const Codecs>(given) : kCodecs;
  const auto fitting = std::ranges::find_if(allowed, [&](Codecs each) {
    const bool finer = current && bytes_per_value(each.up) > bytes_per_value(current->codec_up);
    const double share = finer ? kMostBusyToRefine : kMostBusy;
    // Where latency is most of a round, fewer bytes would not help.
    return costs.transfer(each) <= share * latency / 2 ||
           costs.busy(each, costs.rounds(each, steps_per_transfer, period)) <= share * period;
  });
  const Codecs codecs = fitting == allowed.end() ? allowed.back() : *fitting;
  if (fitting == allowed.end()) {
    steps_per_transfer = std::max(steps_per_transfer, kTransferOverLatency * latency);
  }
  const bool same_codecs = current && current->codec_up == codecs.up;
  uint32_t rounds = costs.rounds(codecs, steps_per_transfer, period);
  // Time that the rounds leave free goes to more of them, which shortens the overlap.
  const uint32_t most =
      costs.rounds(codecs, std::max(kFewestStepsPerTransfer, latency / 2), period);
  while (!policy.given.overlap && rounds < most &&
         costs.busy(codecs, rounds + 1) <= kMostBusy * period) {
    ++rounds;
  }
  if (same_codecs && !policy.given.fragments &&
      is_near(rounds + 1, current->rounds + 1, kSameRounds)) {
    rounds = current->rounds;
  }

  const double busy = costs.busy(codecs, rounds);
  const bool lands_freely = !policy.given.overlap && !measured.in_lockstep;
  const double flight = (lands_freely ? 1 : kFixedOverlapMargin) * busy / rounds;
  if (!policy.given.period) period = std::max(period, flight * rounds);
  Choice choice{.period = whole(period - 1e-6),
                .rounds = rounds,
                .overlap = policy.given.overlap ? policy.overlap : whole(flight),
                .codec_up = codecs.up,
                .codec_down = codecs.down,
                .own_pace = !measured.in_lockstep};
  if (!policy.given.period || policy.period_steps == 0) {
    choice.period = std::max<uint64_t>(choice.period, rounds * (policy.overlap + 1));
  }
  if (!policy.given.overlap) {
    choice.overlap = std::min(choice.overlap, std::max<uint64_t>(choice.period / rounds, 1));
  }
  if (!same_codecs || rounds != current->rounds || choice.own_pace != current->own_pace) {
    return choice;
  }
  const auto near = [](uint64_t a, uint64_t b, double factor) {
    return is_near(static_cast<double>(a), static_cast<double>(b), factor);
  };
  const bool too_short = !lands_freely && busy / rounds > static_cast<double>(current->overlap) &&
                         choice.overlap > current->overlap;
  const bool same = near(choice.period, current->period, kSamePeriod) && !too_short &&
                    near(choice.overlap + 1, current->overlap + 1, kSameOverlap);
  return same ? *current : choice;
}

std::string describe(const Choice& choice) {
  std::string codecs(codec_of(choice.codec_up).name());
  if (choice.codec_down != choice.codec_up) {
    codecs += " up and " + std::string(codec_of(choice.codec_down).name()) + " back";
  }
  return "H " + std::to_string(choice.period) + ", " + std::to_string(choice.rounds) +
         (choice.rounds == 1 ? " fragment" : " fragments") + ", overlap " +
         std::to_string(choice.overlap) + ", " + codecs +
         (choice.own_pace ? "" : ", all islands in step");
}

std::string describe(const Measured& measured) {
  std::string text = "a step takes " + rounded(1e3 * measured.pace);
  if (measured.slowest_pace > 1.1 * measured.pace)
    text += " to " + rounded(1e3 * measured.slowest_pace);
  text += " ms";
  if (measured.seconds_per_byte > 0) {
    text += ", the link carries " + rounded(8e-6 / measured.seconds_per_byte) + " Mbit/s";
  }
  if (measured.round_trip > 0) {
    text += ", a round trip takes " + rounded(1e3 * measured.round_trip) + " ms";
  }
  if (measured.host_seconds > 0) {
    text += ", and a period's copies take " + rounded(1e3 * measured.host_seconds) + " ms";
  }
  return text;
}

}  // namespace zeroband
