// A simulated island: a script that trains, and ranks that obey directives and check them.
#include "world.h"

namespace zeroband::simulation {
namespace {

constexpr uint64_t kSteps = 3;

Offer offer_of(uint32_t shards) {
  Offer offer{.model = {{"weight", {6}}}, .layout = {.ranks = 1, .groups = {{0}}}};
  for (int64_t size = 6 / shards, offset = 0; offset < 6; offset += size) {
    offer.layout.shards.push_back({0, {{offset}, {size}}, 0});
  }
  return offer;
}

}  // namespace

Site::Site(World& world, size_t own_slot, const std::optional<Checkpoint>& checkpoint)
    : slot(own_slot), id(((world.random(1ULL << 40) + 1) * 1024) + own_slot), world_(world) {
  const Conditions& conditions = world.conditions;
  const std::string name = World::name_of(slot);
  const bool standalone = slot == conditions.islands;
  NodeConfig config{"run",
                    {.id = id, .name = name, .address = name, .standalone = standalone},
                    {"seed"},
                    slot == (conditions.standalone ? conditions.islands : 0),
                    kHeartbeat};
  if (standalone) {
    config.seeds.clear();
    node.emplace(config, std::nullopt, world.now);
    return;
  }
  // Like a user who lists a second address, in case the first machine never returns.
  config.seeds.push_back(World::name_of(conditions.islands - 1));
  const Profile profile{id,
                        name,
                        {name},
                        {},
                        conditions.min_islands,
                        static_cast<uint32_t>(kHeartbeat.count()),
                        static_cast<uint32_t>(conditions.round_timeout.count()),
                        conditions.pause_for_joins};
  node.emplace(config, Member(profile, -1), world.now);
  state.id = value = world.random(3) + 1;
  if (checkpoint) {
    state = checkpoint->state;
    value = checkpoint->value;
    node->update(world.now, [&](Member& member) { member.claim_index(checkpoint->index); });
  }
  world.values.emplace(state.id, value);
  training_until = world.now + Time(world.random(400));
}

bool Site::frozen() const { return world_.now < frozen_until; }

void Site::tick() {
  node.value().tick(world_.now);
  pump();
  if (slot == world_.conditions.islands) return;
  for (const auto step : {&Site::watch_links, &Site::submit, &Site::exchange, &Site::download}) {
    if (halted.empty()) (this->*step)();
    pump();
  }
}

void Site::pump() {
  for (Action& action : node.value().take_actions()) world_.act(*this, std::move(action));
  if (slot == world_.conditions.islands) return;
  for (Directive& directive : node.value().take_directives()) {
    std::visit(
        Overloaded{
            [&](View& next) {
              for (const std::string& reason : next.reasons) world_.say(slot, reason);
              view = std::move(next);
              index = view.find(id)->index;
            },
            [&](const Start& start) { on_start(start); },
            [&](const Fetch& order) {
              world_.say(slot, "fetches round " + std::to_string(order.round));
              start_ = {};
              downloaded_ = 0;
              fetch = order;
            },
            [&](const Adopt& adopt) { on_adopt(adopt.state); },
            [&](const Finish& finish) { on_finish(finish.outcome); },
            [&](const Halt& halt) {
              world_.say(slot, "halts: " + halt.reason);
              const bool timed_out =
                  halt.reason.starts_with("gave up") && world_.conditions.round_timeout < 1min;
              require(timed_out || (!joined && halt.reason.find("unrelated") != std::string::npos),
                      "an island saw an exception");
              halted = halt.reason;
            },
            [&](const Notice& notice) { world_.say(slot, "waits for " + notice.waiting); },
        },
        directive);
  }
}

void Site::submit() {
  const Conditions& conditions = world_.conditions;
  if (operation || world_.now < training_until || view.places.empty()) return;
  if (!conditions.rounds && !view.started) {
    node.value().update(world_.now, [](Member& member) { member.want_in(); });
    return;
  }
  if (!conditions.rounds || call_is_next_) {
    operation = {OpKind::call, "barrier()", 1};
  } else {
    operation = joined ? Operation{OpKind::round, "", kSteps, kSteps} : Operation();
  }
  node.value().update(world_.now, [&](Member& member) {
    if (operation.value().kind == OpKind::join) member.offer(offer_of(1 + (slot % 2)), state);
    member.submit(operation.value());
  });
}

void Site::on_start(const Start& start) {
  require(operation.has_value(), "a start with no operation");
  start_ = start;
  fetch.reset();
  download_ticks_ = 0;
  voted_ = false;
  received_.clear();
  parties_.clear();
  std::set<int32_t> indices;
  for (const Place& place : view.places) {
    if (start.alone ? place.id != id : !place.taking_part) continue;
    parties_.push_back(place);
    require(indices.insert(place.index).second, "two islands have one index");
  }
  world_.say(slot, "starts attempt " + std::to_string(start.attempt) + " with " +
                       std::to_string(parties_.size()) + " islands");
}

// Directly, or through every island that owns a slice.
bool Site::hears_from(const Site& other) const {
  if (parties_.size() <= 2) return world_.linked(*this, other);
  if (world_.conditions.islands > 16) return true;
  return std::ranges::all_of(parties_, [&](const Place& place) {
    const Site* owner = world_.find(place.id);
    return place.share == 0 ||
           (owner != nullptr && world_.linked(*this, *owner) && world_.linked(*owner, other));
  });
}

void Site::exchange() {
  if (start_.ballot == 0 || voted_) return;
  const bool is_call = operation.value().kind == OpKind::call;
  for (const Place& place : parties_) {
    const Site* other = world_.find(place.id);
    if (other != nullptr && other->start_.ballot == start_.ballot &&
        (other->operation.value().kind == OpKind::call) == is_call && hears_from(*other)) {
      received_[place.id] = other->start_.weight;
    }
  }
  if (received_.size() < parties_.size() || world_.random(3) == 0) return;
  if (world_.conditions.islands <= 16 && world_.random(50) == 0) {  // A connection broke.
    node.value().update(world_.now, [&](Member& member) { member.on_failed(start_.ballot); });
    return;
  }
  voted_ = true;
  const Vote vote{start_.ballot, is_call ? 0 : value, 1};
  node.value().update(world_.now, [&](Member& member) { member.on_done(vote); });
}

void Site::download() {
  if (!fetch || downloaded_ != 0) return;
  const Fetch order = *fetch;
  for (const Place& place : view.places) {
    const Site* donor =
        place.role == Role::active && !place.behind ? world_.find(place.id) : nullptr;
    if (donor == nullptr || donor == this || donor->fetch || !world_.linked(*this, *donor))
      continue;
    if (world_.conditions.pause_for_joins && donor->start_.ballot == 0) continue;
    const bool warm = ++download_ticks_ >= world_.conditions.download_ticks;
    if (warm && donor->state.id == order.target) downloaded_ = donor->value;
    node.value().update(world_.now, [&](Member& member) {
      member.on_fetched(order.serial, warm, downloaded_ != 0);
    });
    return;
  }
}

void Site::watch_links() {
  LinkHealth health{.settled = true, .accepts = !world_.conditions.dial_out_only.contains(slot)};
  health.accepts = health.accepts && (last_visitor > 0 || !linked_at_.empty());
  for (const Place& place : view.places) {
    if (place.id == id || world_.conditions.islands > 16) continue;
    const Site* other = world_.find(place.id);
    Time& linked_at = linked_at_.try_emplace(place.id, world_.now).first->second;
    if (place.role == Role::idle || (other != nullptr && world_.linked(*this, *other))) {
      linked_at = world_.now;
    } else if (world_.now - linked_at > kHeartbeat) {
      health.unreachable.push_back(place.id);
    } else {
      health.settled = false;
    }
  }
  node.value().update(world_.now, [&](Member& member) { member.on_links(std::move(health)); });
}

void Site::on_adopt(const Lineage& adopted) {
  world_.say(slot, "adopts round " + std::to_string(adopted.round));
  require(fetch && fetch->target == adopted.id && downloaded_ != 0, "adopted half a state");
  require(!joined || adopted.work >= state.work, "a state with less work won");
  state = adopted;
  value = downloaded_;
  fetch.reset();
  download_ticks_ = 0;
  ++adoptions;
}

void Site::on_finish(const Outcome& outcome) {
  require(operation.has_value() && outcome.error.empty(), "an operation failed");
  const bool is_call = operation.value().kind == OpKind::call;
  if (outcome.ballot != 0) {
    require(outcome.ballot == start_.ballot && voted_, "a commit of a result that is not held");
    std::map<Id, uint64_t> counted;
    std::vector<Id> contributors;
    for (const Contributor& each : outcome.contributors) {
      counted[each.id] = each.weight;
      contributors.push_back(each.id);
    }
    require(counted == received_, "a result was divided by the wrong total");
    require(world_.commits.try_emplace(outcome.ballot, contributors).first->second == contributors,
            "one ballot had two outcomes");
    if (!is_call) {
      require(outcome.state.round == state.round + 1, "a round was skipped or repeated");
      for (const auto& [island, weight] : received_) value = mix(mix(value, island), weight);
    }
    if (!is_call || !world_.conditions.rounds) {
      full_commits = contributors.size() == world_.living() ? full_commits + 1 : 0;
    }
    last_ballot = outcome.ballot;
    world_.say(slot, (is_call ? "call" : "round " + std::to_string(outcome.state.round)) + " of " +
                         std::to_string(contributors.size()) + " islands");
  }
  if (!is_call) {
    state = outcome.state;
    joined = true;
    require(world_.values.try_emplace(state.id, value).first->second == value,
            "two islands have different values of one state");
  }
  call_is_next_ = world_.conditions.calls && !is_call;
  operation.reset();
  fetch.reset();
  start_ = {};
  training_until = world_.now + Time(1 + world_.random(250));
}

}  // namespace zeroband::simulation
