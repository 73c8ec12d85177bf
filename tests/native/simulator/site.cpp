#include "site.h"

#include "protocol/json.h"

namespace zeroband::simulation {
namespace {

// In ddp and dpu all islands must have one shape, so it is drawn for the run.
Sharding draw_sharding(Environment& environment) {
  Dice for_run(environment.seed);
  Dice& dice = environment.conditions.gradients ? for_run : environment.dice;
  return {static_cast<uint32_t>(1 + dice.below(environment.conditions.most_ranks)),
          static_cast<Sharding::Kind>(dice.below(Sharding::kKinds))};
}

}  // namespace

template <class Event>
void Site::handle(const Event& event) {
  using Timer = std::chrono::steady_clock;
  const auto began = environment.membership_time ? Timer::now() : Timer::time_point();
  event(environment.now());
  if (environment.membership_time) *environment.membership_time += Timer::now() - began;
  for (const Action& action : election_->take_actions()) network_.act(slot, action);
  if (!barrier_) return;
  for (Directive& directive : barrier_->take_directives()) direct(std::move(directive));
}

Site::Site(Environment& shared, ControlNetwork& network, size_t own_slot,
           const std::optional<Checkpoint>& checkpoint)
    : environment(shared),
      slot(own_slot),
      id(1 + shared.dice.below(1ULL << 50)),
      sharding(draw_sharding(shared)),
      process(shared.clock.spawn()),
      observer(shared, slot, id),
      network_(network) {
  network_.listen(
      slot, process,
      {[this](ConnectionId connection, Message message) {
         handle([&](Time now) { election_->on_message(now, connection, std::move(message)); });
       },
       [this](ConnectionId connection, ConnectionError error) {
         handle([&](Time now) { election_->on_lost(now, connection, error, "closed"); });
       },
       [this](ConnectionId connection) {
         handle([&](Time now) { election_->on_heard(now, connection); });
       },
       [this] { return election_->followed(); }});
  environment.relays[slot] = &process;
  const Conditions& conditions = environment.conditions;
  const bool standalone = slot == conditions.islands;
  ElectionConfig config{.run = "run",
                        .self = {.id = id,
                                 .name = name_of(slot) + environment.name_suffixes[slot],
                                 .address = name_of(slot),
                                 .standalone = standalone},
                        .holds_seed = slot == conditions.seed_slot(),
                        .heartbeat_timeout = kHeartbeat};
  if (standalone) {
    election_.emplace(std::move(config), std::nullopt, environment.now());
  } else {
    start_island(std::move(config));
    script = (conditions.gradients ? gradient_script : diloco_script)(*this, checkpoint);
  }
  tick();
}

void Site::start_island(ElectionConfig config) {
  const Conditions& conditions = environment.conditions;
  environment.say(slot, "has ", sharding.ranks, " ranks, sharding ",
                  static_cast<int>(sharding.kind));
  // Like a user who lists a second address, in case the first machine never returns.
  config.seeds = {"seed", name_of(conditions.islands - 1)};
  if (conditions.other_run) config.seeds.push_back(name_of(conditions.other_run_slot()));
  const std::vector addresses(sharding.ranks, name_of(slot));
  const Profile profile{
      .id = id,
      .name = config.self.name,
      .addresses = addresses,
      .min_islands = conditions.min_islands,
      .heartbeat_timeout_ms = static_cast<uint32_t>(kHeartbeat.count()),
      .round_timeout_ms = static_cast<uint32_t>(conditions.round_timeout.count())};
  election_.emplace(std::move(config), IslandProtocol(profile, -1), environment.now());
  barrier_.emplace(*election_, profile, environment.now());
  for (uint32_t index = 0; index < sharding.ranks; ++index) {
    Rank& rank = *ranks.emplace_back(std::make_unique<Rank>(
        environment, index == 0 ? process : environment.clock.spawn(), process, slot,
        SessionConfig{.profile = profile, .rank = index, .siblings = addresses},
        [this, index](RankMessage message) { tell_rank_zero(index, std::move(message)); }));
    environment.clock.after(environment.dice.up_to(kTick), rank.process,
                            [this, &rank] { tick_rank(rank); });
  }
}

void Site::tick() {
  environment.clock.after(kTick, process, [this] { tick(); });
  handle([&](Time now) {
    if (barrier_) barrier_->tick(now);
    election_->tick(now);
  });
  if (script) script->advance();
}

void Site::tick_rank(Rank& rank) {
  environment.clock.after(kTick, rank.process, [this, &rank] { tick_rank(rank); });
  try {
    rank.plane.tick(environment.now());
  } catch (const PeerError& error) {
    const bool too_slow = std::string_view(error.what()).starts_with("this island cannot catch up");
    if (!too_slow && !std::string_view(error.what()).starts_with("gave up")) throw;
    update([&](IslandProtocol& island) {
      island.halt({error.what(), too_slow ? Cause::too_slow : Cause::timed_out});
    });
  }
}

// As in a real island, only what goes between two processes is serialised.
void Site::tell_rank_zero(uint32_t rank, RankMessage message) {
  if (rank != 0) message = parse<RankMessage>(serialise(message)).value();
  ranks[rank]->to_rank_zero.post([this, rank, message = std::move(message)]() mutable {
    handle([&](Time now) { barrier_->on_message(now, rank, std::move(message)); });
  });
}

void Site::direct(Directive directive) {
  observer.on_directive(directive);
  const auto give = [this](Rank& rank, Directive given) {
    rank.from_rank_zero.post([this, &rank, given = std::move(given)]() mutable {
      const bool wakes = std::holds_alternative<Finish>(given);
      rank.plane.on_directive(std::move(given));
      if (wakes) environment.clock.after(0ms, process, [this] { script->advance(); });
    });
  };
  if (ranks.size() > 1) {
    const Directive parsed = parse<Directive>(serialise(directive)).value();
    for (const auto& rank : std::span(ranks).subspan(1)) give(*rank, parsed);
  }
  give(*ranks.front(), std::move(directive));
}

void Site::update(const std::function<void(IslandProtocol&)>& change) {
  handle([&](Time now) { election_->update(now, change); });
}

void Site::say_goodbye() {
  handle([&](Time now) { election_->leave(now); });
}

void Site::terminate() {
  if (observer.terminated) return;
  environment.say(slot, "is sent SIGTERM");
  observer.terminated = environment.now();
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) tell_rank_zero(rank, Terminating());
}

bool Site::has_frozen_rank() const {
  return frozen() || std::ranges::any_of(ranks, [&](const auto& rank) {
           return environment.clock.frozen(rank->process);
         });
}

void Site::kill(bool power_cut) {
  environment.relays.erase(slot);
  process.killed = !power_cut;
  network_.remove(slot, power_cut);
  process.alive = false;
  for (const auto& rank : ranks) {
    rank->process.alive = false;
    if (!power_cut) rank->transport.close_links();
  }
}

void Site::freeze(Time duration, std::optional<size_t> rank) {
  const auto stop = [&](Process& each) {
    each.frozen_until = std::max(each.frozen_until, environment.now() + duration);
  };
  environment.say(slot, rank ? "has a rank frozen for " : "frozen for ", duration.count(), " ms");
  if (rank) return stop(ranks.at(*rank)->process);
  stop(process);
  for (const auto& each : ranks) stop(each->process);
}

}  // namespace zeroband::simulation
