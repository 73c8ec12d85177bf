#include "scenarios.h"

namespace zeroband::simulation {
namespace {

// Half are exact, because the reference can then see the smallest error.
void choose_codecs(Policy& policy, Dice& dice) {
  const bool exact = dice.one_in(2);
  policy.codec_up = static_cast<CodecId>(exact ? 0 : dice.below(codecs().size()));
  policy.codec_down = static_cast<CodecId>(exact ? 0 : dice.below(codecs().size() - 1));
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

// The tuner is free in most of its choices. The last of the model's fragments is empty at first.
Policy tuned_policy(Dice& dice) {
  Policy policy = random_policy(dice);
  policy.tuned = true;
  policy.given = {.period = policy.period_steps == 0 || dice.one_in(3),
                  .fragments = dice.one_in(5),
                  .overlap = dice.one_in(5),
                  .codec = dice.one_in(2)};
  if (!policy.given.fragments) policy.fragments = kFirstParameters + 1;
  if (!policy.given.overlap) policy.overlap = 0;
  return policy;
}

void choose_training(Conditions& conditions, Dice& dice) {
  Policy& policy = conditions.policy = random_policy(dice);
  conditions.gradients = dice.one_in(5);
  if (!conditions.gradients) return;
  if (policy.codec_up == CodecId::int2) policy.codec_up = CodecId::int8;
  policy.period_steps = policy.fragments = 1;
  policy.period_seconds = 0;
  policy.overlap = dice.below(2);
}

Conditions any_training(uint64_t seed) {
  Dice dice(mix(seed, 1));
  Conditions conditions{.islands = 2 + dice.below(2)};
  conditions.min_islands = conditions.islands;
  choose_training(conditions, dice);
  return conditions;
}

Conditions any_diloco(uint64_t seed) {
  Dice dice(mix(seed, 1));
  return {.min_islands = 3, .policy = random_policy(dice)};
}

std::unique_ptr<World> running(uint64_t seed, Conditions conditions, bool verbose) {
  Dice dice(~seed);
  choose_codecs(conditions.policy, dice);
  if (conditions.gradients && conditions.policy.codec_up == CodecId::int2) {
    conditions.policy.codec_up = CodecId::int8;
  }
  conditions.verbose = verbose;
  auto world = std::make_unique<World>(seed, std::move(conditions));
  world->launch_all();
  world->converge();
  return world;
}

bool has_logged(const Observer& observer, EventKind kind, std::string_view words) {
  return std::ranges::any_of(observer.events, [&](const auto& event) {
    return event.first == kind && event.second.find(words) != std::string::npos;
  });
}

void damage_is_repaired(World& world, size_t slot, bool resealed) {
  world.run_until([&] { return world.script(slot).is_between_rounds(); }, "no progress");
  const Id island = world.sites[slot]->id;
  const uint64_t adoptions = world.observer(slot).adoptions;
  world.script(slot).damage(resealed);
  world.run_until(
      [&] { return world.sites[slot]->id != island || world.observer(slot).adoptions > adoptions; },
      "damage goes unnoticed");
  world.converge(1);
}

void hold_at(World& world, uint64_t round) {
  const auto is_held = [&](const Site& site) {
    return site.script->training_until > world.now() + 1min;
  };
  world.run_until(
      [&] {
        for (const auto& site : world.sites) {
          if (!site || !site->script || site->observer.state.round < round || site->observer.busy())
            continue;
          site->script->training_until = world.now() + 1h;
        }
        return world.all_islands(is_held);
      },
      "an island does not reach the round");
  world.run_for(2 * kHeartbeat);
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
