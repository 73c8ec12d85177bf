// Seeded properties of what a coordinator learns from rounds, and of the plans that follow.
#include <boost/core/lightweight_test.hpp>
#include <cmath>
#include <random>

#include "membership/commit.h"

namespace zeroband {
namespace {

using Dice = std::mt19937_64;
using namespace std::chrono_literals;

constexpr uint32_t kFragments = 8;
constexpr int64_t kValuesPerFragment = 3'000'000;
constexpr Time kOneWay = 50ms;

double between(Dice& dice, double least, double most) {
  return std::uniform_real_distribution(least, most)(dice);
}

// Two islands that have left their starting plan. The coordinator runs in the first.
class Run {
 public:
  Run() {
    Offer offer{.policy = {.period_steps = 30,
                           .fragments = kFragments,
                           .codec_up = CodecId::int8,
                           .codec_down = CodecId::int8,
                           .tuned = true}};
    for (uint32_t fragment = 0; fragment < kFragments; ++fragment) {
      offer.model.parameters.push_back({std::to_string(fragment), {kValuesPerFragment}, fragment});
    }
    for (const Id id : {1, 2}) {
      IslandRecord& island = roster_.islands.emplace_back(id, Profile{.id = id}, true);
      island.offer = offer;
      island.view.taking_part = true;
      island.round_trips = {id == 1 ? 0ms : 2 * kOneWay};
    }
    start_tuning(offer.policy, roster_.state);
    roster_.state.plan.probe = 0;
    roster_.state.tuning.adapted = roster_.state.tuning.choice.own_pace = true;
  }

  // One island comes late, and the other has the result as soon as that one's bytes have arrived.
  void round(Id late, double megabits, double host_seconds) {
    const auto values = static_cast<uint64_t>(roster_.state.plan.span * kValuesPerFragment);
    const double bits = 8 * static_cast<double>(values) * bytes_per_value(choice().codec_up);
    const Time sending(std::llround(bits / megabits / 1e3));
    now_ += 1min;
    for (IslandRecord& island : roster_.islands) {
      const bool is_late = island.profile.id == late;
      const Time came = is_late ? now_ : now_ - 30s;
      const Time voted = is_late ? now_ + 1ms : now_ + sending + kOneWay;
      const Time delay = island.round_trips.front() / 2;
      Report report{.operation = Operation{.kind = OpKind::round,
                                           .weight = 1,
                                           .steps = 1,
                                           .pace = 0.1,
                                           .host_seconds = host_seconds / choice().rounds}};
      island.note_times(came + delay, report);
      island.set_report(report);
      report.vote = {.sums = {.values = values},
                     .age_ms = static_cast<uint32_t>((voted - came).count())};
      island.note_times(voted + delay, report);
      island.set_report(report);
    }
    roster_.state = round_outcome(roster_, roster_.state.id + 1, now_).state;
    for (IslandRecord& island : roster_.islands) island.set_report({});
  }

  [[nodiscard]] const Choice& choice() const { return roster_.state.tuning.choice; }
  [[nodiscard]] size_t changes() const { return roster_.events.size(); }
  [[nodiscard]] double measured_megabits() const {
    return 8e-6 / roster_.samples.seconds_per_byte.back();
  }

 private:
  Roster roster_;
  Time now_{};
};

void a_link_is_measured_alike_whichever_island_comes_last(Dice& dice) {
  const double megabits = between(dice, 20, 200);
  Run run;
  for (Id turn = 0; turn < 20; ++turn) {
    run.round(1 + (turn % 2), megabits, 0);
    BOOST_TEST_LE(std::abs((run.measured_megabits() / megabits) - 1), 0.02);
  }
}

void noise_does_not_move_a_plan_but_a_faster_link_does(Dice& dice) {
  const double megabits = between(dice, 20, 100);
  const double host_seconds = between(dice, 0.02, 0.06);
  Run run;
  const auto hold = [&](int rounds, double rate) {
    for (int round = 0; round < rounds; ++round) {
      const double luck = round % 23 == 0 ? 1.7 : between(dice, 0.9, 1.1);
      const double load = (round / 20) % 2 == 0 ? 1 : 1.4;
      run.round(1 + (dice() % 2), luck * rate, load * host_seconds);
    }
  };
  hold(100, megabits);
  const size_t settled = run.changes();
  hold(400, megabits);
  BOOST_TEST_LE(run.changes(), settled + 2);
  hold(24, 300);
  BOOST_TEST(run.choice().codec_up == CodecId::int8);
}

}  // namespace
}  // namespace zeroband

int main() try {
  for (uint64_t seed = 0; seed < 100 && boost::detail::test_errors() == 0; ++seed) {
    zeroband::Dice dice(seed);
    zeroband::a_link_is_measured_alike_whichever_island_comes_last(dice);
    zeroband::noise_does_not_move_a_plan_but_a_faster_link_does(dice);
    if (boost::detail::test_errors() != 0) std::cout << "FAILED with seed " << seed << '\n';
  }
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
