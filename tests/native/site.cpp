// A simulated island: a script that trains, and ranks that obey directives and check them.
#include "world.h"

namespace zeroband::simulation {
namespace {

constexpr uint64_t kSteps = 3;
constexpr uint64_t kRoundsPerRequest = 8;

Offer offer_of(size_t parameters, uint32_t shards) {
  Offer offer{.layout = {.ranks = 1, .groups = {{0}}}};
  for (uint32_t parameter = 0; parameter < parameters; ++parameter) {
    offer.model.push_back({"weight" + std::to_string(parameter), {6}});
    for (int64_t size = 6 / shards, offset = 0; offset < 6; offset += size) {
      offer.layout.shards.push_back({parameter, {{offset}, {size}}, 0});
    }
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
    state.revision = 0;  // A checkpoint does not keep it.
    value = checkpoint->value;
    parameters = checkpoint->parameters;
    node->update(world.now, [&](Member& member) { member.claim_index(checkpoint->index); });
  }
  world.values.emplace(state.id, value);
  training_until = world.now + Time(world.random(400));
}

Checkpoint Site::checkpoint() const {
  return state.revising ? before_revision_ : Checkpoint{state, value, index, parameters};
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
    std::visit(Overloaded{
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
                     const bool timed_out = halt.reason.starts_with("gave up") &&
                                            world_.conditions.round_timeout < 1min;
                     const bool unrelated =
                         !joined && halt.reason.find("unrelated") != std::string::npos;
                     const bool missed_end = halt.reason.starts_with("the run has ended") &&
                                             world_.conditions.total_steps > 0;
                     require(timed_out || unrelated || missed_end, "an island saw an exception");
                     world_.missed_ends += missed_end ? 1 : 0;
                     halted = halt.reason;
                   },
                   [&](const Notice& notice) { world_.say(slot, "waits for " + notice.waiting); },
               },
               directive);
  }
}

void Site::submit() {
  const Conditions& conditions = world_.conditions;
  if (operation || finished || world_.now < training_until || view.places.empty()) return;
  if (!conditions.rounds && !view.started) {
    node.value().update(world_.now, [](Member& member) { member.want_in(); });
    return;
  }
  operation = next_operation();
  node.value().update(world_.now, [&](Member& member) {
    if (operation.value().kind == OpKind::join) {
      Offer offer = offer_of(parameters, 1 + (slot % 2));
      offer.adaptable = conditions.revisions;
      member.offer(std::move(offer), state);
    }
    member.submit(operation.value());
  });
}

Operation Site::next_operation() {
  const Conditions& conditions = world_.conditions;
  if (!conditions.rounds) return {OpKind::call, "barrier()", 1};
  if (!calls_.empty()) {
    Operation call = calls_.front();
    calls_.pop_front();
    return call;
  }
  const uint64_t total = conditions.total_steps;
  if (stage_ == Stage::poll) return {.kind = OpKind::round, .revises = true, .total = total};
  // The round that a revision has taken the place of does not ask for another.
  const bool repeated = !has_steps_ && state.revision > 0;
  has_steps_ = stage_ == Stage::round;
  if (stage_ == Stage::offer) return {.total = total};
  Operation round{.kind = OpKind::round, .total = total};
  round.last = total != 0 && state.step + kSteps >= total;
  round.revises = conditions.revisions && !repeated && world_.now < world_.last_request &&
                  world_.random(kRoundsPerRequest) == 0;
  if (round.revises) {
    // Loaded weights revise the state and leave the model as it is.
    round.note = std::to_string(parameters + world_.random(2));
    world_.say(slot, "asks for " + round.note + " parameters");
  } else {
    round.weight = round.steps = kSteps;
  }
  return round;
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
  require(adopted.model == identify(offer_of(parameters, 1).model), "adopted another model");
  if (!state.revising) before_revision_ = checkpoint();
  state = adopted;
  value = downloaded_;
  fetch.reset();
  download_ticks_ = 0;
  ++adoptions;
}

void Site::check_commit(const Outcome& outcome) {
  const bool is_call = operation.value().kind == OpKind::call;
  const bool revises = !is_call && outcome.state.revising;
  require(outcome.ballot == start_.ballot && voted_, "a commit of a result that is not held");
  std::map<Id, uint64_t> counted;
  std::vector<Id> contributors;
  for (const Contributor& each : outcome.contributors) {
    counted[each.id] = each.weight;
    contributors.push_back(each.id);
  }
  for (auto& [island, weight] : received_) weight = revises ? 0 : weight;
  require(counted == received_, "a result was divided by the wrong total");
  require(world_.commits.try_emplace(outcome.ballot, contributors).first->second == contributors,
          "one ballot had two outcomes");
  if (revises) {
    require(world_.conditions.revisions, "a revision that nobody asked for");
    require(outcome.state.round == state.round && outcome.state.work == state.work,
            "a revision counted as a round");
  } else if (!is_call) {
    require(outcome.state.round == state.round + 1, "a round was skipped or repeated");
    for (const auto& [island, weight] : received_) value = mix(mix(value, island), weight);
  }
  if (!revises && (!is_call || !world_.conditions.rounds)) {
    full_commits = contributors.size() == world_.living() ? full_commits + 1 : 0;
  }
  last_ballot = outcome.ballot;
  const std::string what = revises ? "revision " + std::to_string(outcome.state.revision)
                                   : "round " + std::to_string(outcome.state.round);
  world_.say(slot,
             (is_call ? "call" : what) + " of " + std::to_string(contributors.size()) + " islands");
}

void Site::on_finish(const Outcome& outcome) {
  const Conditions& conditions = world_.conditions;
  const bool corrected = outcome.model.has_value();
  require(operation.has_value() && (outcome.error.empty() || corrected), "an operation failed");
  if (outcome.ballot != 0) check_commit(outcome);
  if (corrected) {
    conform(outcome);
  } else if (operation.value().kind != OpKind::call) {
    if (!state.revising) before_revision_ = checkpoint();
    state = outcome.state;
    joined = true;
    require(world_.values.try_emplace(state.id, value).first->second == value,
            "two islands have different values of one state");
    if (state.revising || stage_ == Stage::poll) {
      revise(outcome);
    } else {
      stage_ = Stage::round;
      finished = state.end != 0;
      if (conditions.yielding_calls && outcome.ballot != 0) {
        calls_.push_back({.kind = OpKind::call, .signature = "own", .weight = 1, .yields = true});
      }
      if (conditions.calls) calls_.push_back({OpKind::call, "barrier()", 1});
    }
  }
  operation.reset();
  fetch.reset();
  start_ = {};
  training_until = world_.now + Time(1 + world_.random(250));
}

// As Revisions.conform in revision.py.
void Site::conform(const Outcome& outcome) {
  world_.say(slot, "is told of " + std::to_string(outcome.model.value().size()) + " parameters");
  require(operation.value().kind != OpKind::call, "a call was corrected");
  require(!joined || outcome.state.work >= state.work, "a model with less work won");
  state.revision = std::min(state.revision, outcome.state.revision);
  rebuild(outcome.model.value().size(), id);
}

// As Revisions.carry_out: after the first empty round a second one, and then a new offer.
void Site::revise(const Outcome& outcome) {
  if (stage_ == Stage::poll && outcome.ballot == 0) {
    stage_ = Stage::offer;
    return;
  }
  require(std::ranges::count(outcome.contributors, id, &Contributor::id) == 1,
          "an island is to carry out a revision that it had no part in");
  if (stage_ != Stage::poll) {
    wanted_ = parameters;
    for (const Contributor& each : outcome.contributors) {
      if (!each.note.empty()) wanted_ = std::max<size_t>(wanted_, std::stoul(each.note));
    }
    stage_ = Stage::poll;
    return;
  }
  state.revision += has_steps_ ? 2 : 1;
  state.end = 0;
  state.first = World::name_of(slot);
  rebuild(wanted_, world_.random(2));
}

// Islands may differ in the values of the parameters that they add.
void Site::rebuild(size_t count, Id new_values) {
  if (count != parameters) value = mix(mix(value, count), count > parameters ? new_values : 0);
  parameters = count;
  state.id = mix(state.id, value);
  state.revising = false;
  world_.values.emplace(state.id, value);
  stage_ = Stage::offer;
  world_.say(slot, "offers " + std::to_string(count) + " parameters at revision " +
                       std::to_string(state.revision) + ", work " + std::to_string(state.work));
}

}  // namespace zeroband::simulation
