#include "script.h"

#include <cmath>

#include "site.h"

namespace zeroband::simulation {
namespace {

constexpr uint64_t kRoundsPerRequest = 8;
constexpr size_t kCallValues = 5;
constexpr float kEnormous = 1e5F;
constexpr float kDecay = 0.125F;  // Keeps the weights of a long run near 1.

}  // namespace

Script::Script(Site& site, const std::optional<Checkpoint>& checkpoint,
               const std::function<std::unique_ptr<Schedule>()>& make_schedule)
    : site_(site), environment_(site.environment) {
  const Conditions& conditions = environment_.conditions;
  for (const auto& rank : site.ranks) {
    schedules_.push_back(make_schedule());
    if (!conditions.rounds || conditions.calls || conditions.yielding_calls) {
      rank->plane.prepare_for_calls();
    }
  }
  ask(&Schedule::set_total, conditions.total_steps);
  if (checkpoint && checkpoint->weights_only) {
    loaded_ = true;
    own_.timetable = Timetable(conditions.policy);
    own_.state.anchor = own_.weights = checkpoint->weights;
    rebuild(checkpoint->parameters, 0);
  } else if (checkpoint) {
    own_ = *checkpoint;
    ask(&Schedule::restore, std::optional(own_.schedule));
    if (conditions.policy.tuned) own_.timetable.take_back_round();
    site.update([&](IslandProtocol& island) { island.claim_index(own_.index); });
    if (own_.damaged) {
      own_.state.anchor.front() = NAN;
      ask(&Schedule::set_state_id, Id{0});
    }
  } else {
    own_.timetable = Timetable(conditions.policy);
    rebuild(kFirstParameters, environment_.dice.below(3));  // Some islands start out equal.
  }
  if (!conditions.rounds) site.update([](IslandProtocol& island) { island.want_in(); });
  rest(environment_.dice.up_to(6 * conditions.longest_step));
}

void Script::advance() {
  while (!site_.observer.halted && !exits()) {
    if (awaited_ != nullptr) {
      provide_snapshots();
      if (!is_over(*awaited_)) return;
      std::exchange(awaited_, nullptr) == &call_ ? finish_call() : finish_round();
      rest(environment_.dice.up_to(environment_.conditions.longest_step));
    }
    if (finished() || environment_.now() < training_until || !site_.observer.in_view) return;
    if (!environment_.conditions.rounds && !site_.observer.started) return;
    act();
  }
}

bool Script::exits() const {
  const auto is_done = [](const std::shared_ptr<Work>& work) {
    return work->wait_for(0ms) == Work::Status::done;
  };
  return site_.observer.terminated &&
         (awaited_ == nullptr || std::ranges::all_of(awaited_->works, is_done));
}

void Script::act() {
  if (!environment_.conditions.rounds) calls_.emplace_back();
  if (!calls_.empty()) return call();
  if (stage_ == Stage::train) return train();
  if (stage_ == Stage::join) return join();
  submit(round_, std::vector<Request>(locals_.size(), {.operation = ask(&Schedule::poll)}), {});
  await_round();
}

void Script::rest(Time duration) {
  training_until = std::max(training_until, environment_.now() + duration);
  environment_.clock.after(duration, site_.process, [this] { advance(); });
}

Values Script::take_step(const Values& weights) {
  own_.schedule = schedule().save();
  own_.index = site_.observer.index;
  own_.step = schedule().global_step();
  if (stage_ == Stage::train) saved_ = own_;
  const Conditions& conditions = environment_.conditions;
  rest(conditions.step_time > 0ms ? conditions.step_time
                                  : 1ms + environment_.dice.up_to(conditions.longest_step));
  site_.ranks.front()->plane.set_metrics({.steps = ++steps_});
  const uint64_t seed = mix(site_.id, ++draws_);
  Values gradient(weights.size());
  const float size = std::exchange(blows_up_, false) ? kEnormous : 1;
  for (size_t i = 0; i < weights.size(); ++i) {
    gradient[i] =
        (rate ? rate(parameter_at(i)) : 1) * ((kDecay * weights[i]) + (size * noise(seed, i)));
  }
  return gradient;
}

void Script::blow_up() { blows_up_ = environment_.updates_spoilt = true; }

void Script::spoil() { std::ranges::fill(own_.weights, NAN); }

void Script::submit(Pending& pending, std::vector<Request> requests, Part part) {
  pending = {std::make_shared<Submission>(
      Submission{requests[0].operation.kind, std::move(part), environment_.now()})};
  site_.observer.on_submit(pending.submission);
  if (&pending == &round_) calls_since_round_ = 0;
  for (size_t index = 0; index < requests.size(); ++index) {
    Rank& rank = *site_.ranks[index];
    pending.works.push_back(requests[index].work = std::make_shared<Work>());
    rank.from_script.post([&rank, request = std::move(requests[index])]() mutable {
      rank.plane.submit(std::move(request));
    });
  }
}

bool Script::is_over(const Pending& pending) {
  // Asking would swallow a need for a snapshot, but provide_snapshots() has just taken those.
  return std::ranges::all_of(pending.works, [](const std::shared_ptr<Work>& work) {
    return work->wait_for(0ms) == Work::Status::done;
  });
}

// Also while it waits for a call, which may itself wait for the island that needs the snapshot.
void Script::provide_snapshots() {
  for (size_t index = 0; index < round_.works.size(); ++index) {
    if (round_.works[index]->wait_for(0ms) != Work::Status::needs_snapshot) continue;
    Rank& rank = *site_.ranks[index];
    rank.from_script.post([&rank, work = round_.works[index], packed = snapshot(locals_[index])] {
      rank.plane.provide_snapshot(work, packed);
    });
  }
}

// Replicas lie on one host, on two, or each on its own.
std::vector<uint32_t> Script::firsts_of_sharers() const {
  const bool shares = !environment_.conditions.gradients && site_.id % 4 != 0 &&
                      site_.sharding.kind == Sharding::Kind::replicated;
  std::vector<uint32_t> firsts(site_.ranks.size());
  for (uint32_t rank = 0; rank < firsts.size(); ++rank) {
    firsts[rank] = shares && rank != site_.id % 4 ? 0 : rank;
  }
  return firsts;
}

void Script::join() {
  const Conditions& conditions = environment_.conditions;
  Offer offer{.model = toy_model(own_.parameters, conditions.policy.fragments),
              .policy = conditions.policy,
              .adaptable = conditions.revisions,
              .pause_for_joins = conditions.gradients,
              .loaded = loaded_ ? 1U : 0U};
  if (conditions.gradients && site_.sharding.kind == Sharding::Kind::replicated)
    offer.twins.resize(site_.ranks.size());
  offer.layout = layout_of(offer.model, site_.sharding);
  const StateVersion version = ask(&Schedule::version);
  if (version.id != 0) environment_.reference.define(version.id, own_.state);
  locals_.clear();
  const std::vector<uint32_t> firsts = firsts_of_sharers();
  std::map<uint32_t, std::shared_ptr<MemoryFile>> files;
  for (const auto& rank : site_.ranks) {
    const auto model = std::make_shared<LocalModel>(offer, locals_.size());
    Local& local = locals_.emplace_back(Local{model, positions_of(offer.model, model->shards)});
    local.staged.resize(local.positions.size());
    auto& file = files[firsts[model->rank]];
    if (!file) file = std::make_shared<MemoryFile>();
    local.sharers = std::make_shared<Sharers>(file, firsts, model->rank);
    local.mode = make_mode(local);
    rank->from_script.post(
        [&plane = rank->plane, mode = local.mode, version] { plane.attach(mode, version); });
  }
  site_.observer.on_offer(version, offer.model);
  site_.update([&](IslandProtocol& island) { island.offer(std::move(offer), version); });
  const Operation operation = ask(&Schedule::join, false);
  submit(round_, std::vector<Request>(locals_.size(), {.operation = operation}), {});
  await_round();
}

bool Script::wants_revision() {
  return environment_.conditions.revisions && environment_.now() < environment_.last_request &&
         environment_.dice.one_in(kRoundsPerRequest);
}

void Script::submit_round(Operation operation, const RoundPlan& plan, uint64_t weight) {
  if (operation.revises) {
    // Loaded weights revise the state and leave the model as it is.
    operation.note = std::to_string(own_.parameters + environment_.dice.below(2));
    environment_.say(site_.slot, "asks for ", operation.note, " parameters");
  }
  std::vector<Request> requests;
  for (Local& local : locals_) {
    for (size_t i = 0; i < local.staged.size(); ++i)
      local.staged[i] = own_.sent[local.positions[i]];
    requests.push_back({.operation = operation, .input = {arrays_of(local, plan)}});
  }
  submit(round_, std::move(requests),
         {std::make_shared<Values>(own_.sent), weight, 0, own_.residual});
}

ShardArrays Script::arrays_of(Local& local, const RoundPlan& plan) {
  const LocalModel& model = *local.model;
  ShardArrays arrays(model.shards.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!plan.covers(model.offer.model.parameters[model.shards[i].parameter].fragment)) continue;
    arrays[i].data = reinterpret_cast<std::byte*>(&local.staged[model.offsets[i]]);
  }
  return arrays;
}

Values Script::gather(const std::function<std::span<const float>(size_t rank)>& of) const {
  Values whole(values_in(own_.parameters));
  std::vector<uint8_t> seen(whole.size());
  for (size_t rank = 0; rank < locals_.size(); ++rank) {
    const std::span<const float> values = of(rank);
    require(values.size() == locals_[rank].positions.size(),
            "a rank has the wrong count of values");
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t at = locals_[rank].positions[i];
      require(std::exchange(seen[at], 1) == 0 ||
                  std::bit_cast<uint32_t>(whole[at]) == std::bit_cast<uint32_t>(values[i]),
              "the replicas of an island differ");
      whole[at] = values[i];
    }
  }
  return whole;
}

Effect Script::effect_of(const Pending& done) {
  std::set<Effect> effects;
  for (size_t rank = 0; rank < schedules_.size(); ++rank) {
    const auto& [outcome, islands, output] = done.result(rank);
    const bool adopted = output.adopted != nullptr;
    require(outcome.state == done.outcome().state && adopted == (done.submission->adopted != 0),
            "the ranks of an island have different outcomes");
    if (adopted) locals_[rank].mode = output.adopted;
    if (stage_ != Stage::join) {
      effects.insert(schedules_[rank]->finish(outcome, adopted));
    } else {
      effects.insert(outcome.model ? Effect::conform
                                   : schedules_[rank]->on_join(outcome, adopted, keeps_steps_));
    }
  }
  require(effects.size() == 1, "the schedules of an island's ranks disagree");
  return *effects.begin();
}

void Script::finish_round() {
  const Pending done = std::exchange(round_, {});
  const Outcome& outcome = done.outcome();
  const Effect effect = effect_of(done);
  require((effect == Effect::conform) == outcome.model.has_value(), "a correction was ignored");
  if (outcome.model) {
    if (stage_ != Stage::join) own_.timetable.drop_round();
    own_.timetable.take_back_round();
    ask(&Schedule::take_back_round);
    ask(&Schedule::conform_to, outcome.state.revision);
    keeps_steps_ = false;
    return rebuild(outcome.model->parameters.size(), site_.id);
  }
  carry_out(effect, done);
  own_.damaged = false;
  if (outcome.state.revising || stage_ == Stage::poll)
    return revise(outcome, stage_ == Stage::join);
  stage_ = Stage::train;
  ask(&Schedule::take_end);
  if (environment_.conditions.yielding_calls && outcome.ballot != 0) calls_.emplace_back("buffers");
  if (environment_.conditions.calls) calls_.emplace_back();
}

// As in revision.py: after the first empty round comes a poll, and then a new offer.
void Script::revise(const Outcome& outcome, bool after_join) {
  keeps_steps_ = true;
  if (stage_ == Stage::poll && outcome.ballot == 0) {  // It has taken the run's state instead.
    stage_ = Stage::join;
    return;
  }
  require(outcome.find(site_.id) != nullptr,
          "an island is to carry out a revision that it had no part in");
  if (std::exchange(stage_, Stage::poll) == Stage::poll) {
    ask(&Schedule::revise, had_steps_, false);
    return rebuild(wanted_, environment_.dice.below(2));
  }
  had_steps_ = !after_join;
  wanted_ = own_.parameters;
  for (const Contributor& each : outcome.contributors) {
    if (!each.note.empty()) wanted_ = std::max<size_t>(wanted_, std::stoul(each.note));
  }
}

// Islands may differ in the values of the parameters that they add.
void Script::rebuild(size_t parameters, uint64_t new_values) {
  const size_t count = values_in(parameters);
  for (size_t i = own_.weights.size(); i < count; ++i) {
    own_.weights.push_back(noise(new_values, i));
    own_.state.anchor.push_back(own_.weights.back());
  }
  for (Values* each : {&own_.weights, &own_.sent, &own_.state.anchor, &own_.state.momentum}) {
    each->resize(count);
  }
  if (!own_.residual.empty()) own_.residual.resize(count);
  own_.parameters = parameters;
  if (!own_.damaged)
    ask(&Schedule::set_state_id, mix(schedule().version().id, digest(own_.state.anchor, 0)));
  stage_ = Stage::join;
}

void Script::call_beside_round() {
  if (environment_.conditions.calls) calls_.resize(calls_.size() + 1 + (environment_.seed % 2));
}

void Script::call() {
  const auto sum = std::make_shared<Values>(kCallValues);
  std::vector<Request> requests;
  call_data_.clear();
  while (requests.size() < site_.ranks.size()) {
    const Buffer data = call_data_.emplace_back(Buffer::allocate(kCallValues * sizeof(float)));
    const uint64_t seed = mix(site_.id, ++draws_);
    for (size_t i = 0; i < kCallValues; ++i) {
      (*sum)[i] += data.floats()[i] = std::round(100 * noise(seed, i));
    }
    requests.push_back(request_for({.kind = CallKind::all_reduce,
                                    .data = data,
                                    .dtype = DType::float32,
                                    .purpose = calls_.front(),
                                    .excuses = !calls_.front().empty()}));
    requests.back().operation.note = std::to_string(calls_since_round_);
  }
  calls_since_round_ += calls_.front().empty() ? 1 : 0;
  calls_.pop_front();
  submit(call_, std::move(requests), {sum, site_.ranks.size()});
  awaited_ = &call_;
}

void Script::finish_call() {
  for (size_t rank = 0; rank < call_data_.size(); ++rank) {
    const Outcome& outcome = call_.result(rank).outcome;
    require(!outcome.error && outcome.ballot != 0, "a call failed");
    const std::span<float> result = call_data_[rank].floats();
    environment_.reference.check_call(outcome.ballot, {result.begin(), result.end()});
  }
}

}  // namespace zeroband::simulation
