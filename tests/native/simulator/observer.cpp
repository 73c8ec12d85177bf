#include "observer.h"

namespace zeroband::simulation {

void Observer::on_offer(const StateVersion& offered, const Model& model) {
  environment_.say(slot_, "offers ", model.parameters.size(), " parameters at revision ",
                   offered.revision, ", round ", offered.round, ", work ", offered.work);
  state = offered;
  model_ = identify(model);
  parameters_ = model.parameters.size();
}

void Observer::on_directive(const Directive& directive) {
  std::visit(
      Overloaded{
          [&](const View& view) { on_view(view); },
          [&](const Start& start) { on_start(start); },
          [&](const Fetch& fetch) {
            environment_.say(slot_, "fetches round ", fetch.round);
            tries_ = {};
            fetch_target_ = fetch.target;
          },
          [&](const Adopt& adopt) { on_adopt(adopt.state); },
          [&](const Finish& finish) { on_finish(finish); },
          [&](const Halt& halt) { on_halt(halt.reason); },
          [&](const Notice& notice) { environment_.say(slot_, "waits for ", notice.waiting); },
          [&](const Event& event) { on_event(event); },
          [](const Checksum& /*total*/) {},
          [](const Landing& /*landing*/) {},
      },
      directive);
}

void Observer::on_halt(const Reason& reason) {
  environment_.say(slot_, "halts: ", reason.text);
  const Conditions& conditions = environment_.conditions;
  const Cause cause = reason.cause;
  const bool gave_up = cause == Cause::timed_out || cause == Cause::too_few_islands ||
                       cause == Cause::state_lost || cause == Cause::too_slow;
  const bool unrelated = !joined && cause == Cause::unrelated_history;
  const bool missed_end = cause == Cause::run_ended && conditions.total_steps > 0;
  const bool diverged = cause == Cause::diverged && environment_.memory_damaged;
  require((gave_up && conditions.times_out()) || unrelated || missed_end || diverged,
          "an island saw an exception");
  require(!unrelated || state.id == 0 ||
              state.work <= environment_.reference.most_work_beside(state.history),
          "a checkpoint was refused by a run with less work");
  environment_.missed_ends += missed_end ? 1 : 0;
  halted = reason;
}

void Observer::on_event(const Event& event) {
  environment_.say(slot_, event.text);
  require(event.kind != EventKind::state_repaired || environment_.memory_damaged,
          "equal states had different digests");
  require(event.kind != EventKind::clipped || environment_.updates_spoilt,
          "a sound update was clipped");
  events.emplace(event.kind, event.text);
}

void Observer::on_view(const View& view) {
  for (const Event& event : view.events) on_event(event);
  most_work_heard_ = std::max(most_work_heard_, view.state.work);
  // The winner of a split may count the loser's work as its own.
  if (view.state.id == state.id) state.work = std::max(state.work, view.state.work);
  blocked = view.find(island_)->blocked;
  founder_ = view.find(island_)->founder;
  in_view = true;
  started = view.started;
  index = view.find(island_)->index;
  participants_.clear();
  for (const IslandView& island : view.islands) {
    if (island.taking_part) participants_.emplace_back(island.index, island.id);
  }
}

void Observer::on_start(const Start& start) {
  const size_t place = start.concurrent() ? 1 : 0;
  require(place < queue_.size(), "a start with no operation");
  if (!start.concurrent()) tries_ = {};
  fetch_target_ = 0;
  Try& tried = tries_.at(place) = {start.ballot, {island_}};
  if (!start.alone) {
    std::ranges::sort(participants_);
    require(std::ranges::adjacent_find(participants_, {}, &std::pair<int32_t, Id>::first) ==
                participants_.end(),
            "two islands have one index");
    tried.islands.clear();
    for (const auto& [position, island] : participants_) tried.islands.push_back(island);
    std::ranges::sort(tried.islands);
  }
  Part part = queue_[place]->part;
  part.from = state.id;
  environment_.reference.on_start(start.ballot, island_, std::move(part));
  environment_.say(slot_, "starts attempt ", start.position.attempt, ".", start.position.sequence,
                   ".", start.position.turn, " with ", tried.islands.size(), " islands");
}

void Observer::on_adopt(const StateVersion& adopted) {
  environment_.say(slot_, "adopts round ", adopted.round);
  require(fetch_target_ == adopted.id, "adopted half a state");
  require(state.id == 0 || adopted.work >= state.work, "a state with less work won");
  require(adopted.model == model_, "adopted another model");
  state = adopted;
  queue_.at(0)->adopted = adopted.id;
  queue_.at(0)->part.weight = 0;  // Its steps were taken from another anchor.
  fetch_target_ = 0;
  ++adoptions;
}

void Observer::on_finish(const Finish& finish) {
  const Outcome& outcome = finish.outcome;
  const size_t place = finish.concurrent ? 1 : 0;
  if (outcome.error) environment_.say(slot_, outcome.error.text);
  if (terminated && outcome.error.cause == Cause::terminated) return queue_.pop_front();
  require(place < queue_.size() && (!outcome.error || outcome.model), "an operation failed");
  const bool is_call = queue_[place]->kind == OpKind::call;
  if (outcome.ballot != 0) check_commit(outcome, tries_.at(place), is_call);
  for (const Contributor& each : outcome.contributors) {
    require(!finish.concurrent || each.note == outcome.contributors.front().note,
            "a call beside a round met an earlier or later one");
  }
  if (outcome.model) {
    environment_.say(slot_, "is told of ", outcome.model->parameters.size(), " parameters");
    require(!is_call, "a call was corrected");
    // A checkpoint loses nothing by taking on more parameters, and keeps its work.
    const bool loses = joined || (state.id != 0 && outcome.state.id != 0 &&
                                  outcome.model->parameters.size() < parameters_);
    require(!loses || outcome.state.work >= state.work, "a model with less work won");
  } else if (!is_call) {
    const bool afresh = !joined && founder_ && outcome.state.work == 0 &&
                        outcome.state.loaded == 0 && outcome.state.revision == 0;
    require(!afresh || most_work_heard_ == 0,
            "an island that had heard of trained work started afresh");
    if (queue_[place]->kind == OpKind::round)
      waits.push_back(environment_.now() - queue_[place]->at);
    state = outcome.state;
    joined = true;
  }
  queue_.erase(queue_.begin() + static_cast<ptrdiff_t>(place));
  concurrent_calls += place;
  tries_[1] = {};
  if (finish.concurrent) return;
  tries_[0] = {};
  fetch_target_ = 0;
}

void Observer::check_commit(const Outcome& outcome, const Try& tried, bool is_call) {
  require(outcome.ballot == tried.ballot, "a commit of a result that is not held");
  std::vector<Id> islands;
  islands.reserve(outcome.contributors.size());
  for (const Contributor& each : outcome.contributors) islands.push_back(each.id);
  std::ranges::sort(islands);
  require(islands == tried.islands, "a commit names other islands than were summed");
  environment_.reference.on_commit(outcome, is_call);
  require(is_call || outranks(outcome.state, state), "a state does not outrank the one before it");
  const bool revises = !is_call && outcome.state.revising;
  if (revises) {
    environment_.say(slot_, "revision ", outcome.state.revision, " of ", islands.size(),
                     " islands");
    require(environment_.conditions.revisions, "a revision that nobody asked for");
    require(outcome.state.round == state.round && outcome.state.work == state.work,
            "a revision counted as a round");
  } else if (outcome.is_probe()) {
    environment_.say(slot_, "probe of ", islands.size(), " islands");
    require(outcome.state.round == state.round && !outcome.has_weight(), "a probe counted");
  } else if (is_call) {
    environment_.say(slot_, "call of ", islands.size(), " islands");
  } else {
    environment_.say(slot_, "round ", outcome.state.round, " of ", islands.size(), " islands");
    require(outcome.state.round == state.round + 1, "a round was skipped or repeated");
    require(outcome.state.work >= environment_.least_work,
            "the run stays below a sound copy that it can reach");
  }
  if (!revises && !outcome.is_probe() && (!is_call || !environment_.conditions.rounds)) {
    if (outcome.find(island_)->weight > 0) {
      contributed = environment_.now();
      ++contributions;
    }
    full_commits = islands.size() == environment_.living_islands ? full_commits + 1 : 0;
  }
  last_ballot = outcome.ballot;
}

}  // namespace zeroband::simulation
