#include "scenarios.h"

namespace zeroband::simulation {
namespace {

// Half are exact, because the reference can then see the smallest error.
void choose_codecs(Policy& policy, Dice& dice) {
  const bool exact = dice.one_in(2);
  policy.codec_up = static_cast<CodecId>(exact ? 0 : dice.below(codecs().size()));
  policy.codec_down = static_cast<CodecId>(exact ? 0 : dice.below(codecs().size()));
}

}  // namespace

Policy random_policy(Dice& dice) {
  Policy policy = Conditions().policy;
  choose_codecs(policy, dice);
  policy.fragments = static_cast<uint32_t>(1 + dice.below(kFirstParameters));
  policy.overlap = dice.one_in(2) ? 0 : 1 + dice.below(2);
  // Each round must land before the next begins.
  policy.period_steps = (policy.fragments * (policy.overlap + 1)) + dice.below(3);
  if (dice.one_in(5)) {
    policy.period_seconds = static_cast<double>(std::exchange(policy.period_steps, 0)) / 32;
  }
  return policy;
}

void choose_training(Conditions& conditions, Dice& dice) {
  Policy& policy = conditions.policy = random_policy(dice);
  conditions.gradients = dice.one_in(5);
  if (!conditions.gradients) return;
  policy.period_steps = policy.fragments = 1;
  policy.period_seconds = 0;
  policy.overlap = dice.below(2);
}

std::unique_ptr<World> running(uint64_t seed, Conditions conditions, bool verbose) {
  Dice dice(~seed);
  choose_codecs(conditions.policy, dice);
  conditions.verbose = verbose;
  auto world = std::make_unique<World>(seed, std::move(conditions));
  world->launch_all();
  world->converge();
  return world;
}

void finish_with_one_model(World& world) {
  const auto finished = [](const Site& site) { return site.script->finished(); };
  world.run_until([&] { return world.all_islands(finished); }, "an island does not finish");
  const Values* first = nullptr;
  for (const auto& site : std::span(world.sites).first(world.conditions().islands)) {
    if (!site) continue;
    require(site->observer.state.step == world.conditions().total_steps,
            "the run ended at another step");
    if (first == nullptr) first = &site->script->state().anchor;
    require(same_bits(*first, site->script->state().anchor), "islands have different final models");
  }
}

}  // namespace zeroband::simulation
