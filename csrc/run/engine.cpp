#include "run/engine.h"

#include <cmath>

namespace zeroband {
namespace {

constexpr Time kTick{25};
// Members name what blocks them, so their own deadlines come first.
constexpr int kHeartbeatsOfGrace = 5;

}  // namespace

Engine::Engine(Loop& loop, const Security& security, Position position, const Profile& profile,
               Board& board, std::function<void(RankMessage)> tell_leader)
    : loop_(loop),
      position_(std::move(position)),
      heartbeat_timeout_(profile.heartbeat_timeout_ms),
      round_timeout_(profile.round_timeout_ms),
      board_(board),
      tell_leader_(std::move(tell_leader)),
      links_(loop, security, position_.island, position_.rank,
             static_cast<uint32_t>(position_.siblings.size()), heartbeat_timeout_,
             {[this](const LinkKey& from, const FrameHeader& h) { return on_header(from, h); },
              [this](const LinkKey& from, Frame frame) { on_frame(from, std::move(frame)); },
              [this](const LinkKey& link) { on_break(link); }}),
      transfers_(links_, pool_, position_.island,
                 [this] {
                   if (round_ && !std::exchange(snapshot_asked_, true)) {
                     jobs_.front().ticket->ask_for_snapshot();
                   }
                 }),
      breaks_(heartbeat_timeout_),
      ticker_(loop, kTick, [this] { tick(); }) {}

void Engine::accept(Opened opened) {
  accepts_ = accepts_ || (opened.greeting.from_island != position_.island &&
                          opened.greeting.to_island == position_.island);
  if (failure_.empty()) links_.accept(std::move(opened));
}

void Engine::prepare_for_calls() {
  if (!std::exchange(makes_calls_, true)) replan();
}

void Engine::attach(std::shared_ptr<OuterState> state, Lineage lineage) {
  transfers_.attach(std::move(state), std::move(lineage));
  tiling_.reset();
  replan();
}

void Engine::submit(Job job) {
  if (!failure_.empty()) {
    job.ticket->complete({.outcome = {.error = failure_}});
    return;
  }
  jobs_.push_back(std::move(job));
  if (jobs_.size() == 1) begin_next();
}

void Engine::provide_snapshot(const std::shared_ptr<Ticket>& ticket, Buffer snapshot) {
  if (!jobs_.empty() && jobs_.front().ticket == ticket && !result_.adopted) {
    transfers_.provide(std::move(snapshot));
  }
}

void Engine::begin_next() {
  if (!jobs_.empty()) tell_leader_(jobs_.front().operation);
  board_.post([&](Bulletin& bulletin) {
    bulletin.busy = !jobs_.empty();
    bulletin.operations += jobs_.empty() ? 0 : 1;
    bulletin.bytes_sent = links_.bytes_sent();
    bulletin.bytes_per_second = links_.bytes_per_second();
    bulletin.fraction = 0;
  });
}

void Engine::on_directive(Directive directive) {
  if (!failure_.empty()) return;
  std::visit(Overloaded{
                 [&](View& view) { on_view(std::move(view)); },
                 [&](const Start& order) { start(order); },
                 [&](const Fetch& fetch) {
                   drop_attempt();
                   transfers_.fetch(fetch);
                   report_download();
                 },
                 [&](const Adopt& adopt) { transfers_.adopt(adopt.state, result_); },
                 [&](const Finish& order) { finish(order.outcome); },
                 [&](const Halt& order) { halt(order.reason); },
                 [&](const Notice& notice) {
                   board_.post([&](Bulletin& bulletin) {
                     (notice.within_island ? bulletin.waiting_within_island : bulletin.waiting) =
                         notice.waiting;
                   });
                 },
             },
             directive);
}

void Engine::on_view(View view) {
  if (view.layouts.size() == view.layout_ids.size()) {
    std::map<Id, Layout> layouts;
    for (size_t i = 0; i < view.layouts.size(); ++i) {
      layouts[view.layout_ids[i]] = std::move(view.layouts[i]);
    }
    if (layouts != layouts_) tiling_.reset();
    layouts_ = std::move(layouts);
  }
  view.layouts.clear();
  for (const std::string& reason : view.reasons) board_.log(reason);
  // An attempt of an older view may still commit, so it keeps its results, but nothing else is due.
  across_ = std::max(across_, std::pair(view.attempt, view.sequence));
  view_ = std::move(view);
  replan();
  links_.resume();
  board_.post([&](Bulletin& bulletin) { bulletin.view = view_; });
}

void Engine::replan() {
  const Holding* holding = transfers_.state() ? transfers_.state()->holding().get() : nullptr;
  const Place* own = view_.find(position_.island);
  if (!tiling_ && holding != nullptr && own != nullptr && layouts_.contains(holding->layout_id)) {
    for (const auto& [id, layout] : layouts_) validate(holding->offer.model, layout);
    tiling_ = std::make_shared<Tiling>(holding->offer.model, layouts_, holding->layout_id,
                                       position_.rank);
  }
  links_.want(links_needed(view_, position_, makes_calls_, holding, tiling_.get()));
  transfers_.on_view(view_, tiling_);
}

Terms Engine::terms_of(const Start& start) {
  std::vector<const Place*> places;
  for (const Place& place : view_.places) {
    if (start.alone ? place.id == position_.island : place.taking_part) places.push_back(&place);
  }
  // Indices survive a restart, so a resumed run sums in the same order.
  std::ranges::sort(places, {}, &Place::index);
  const Id key = mix(start.ballot, jobs_.front().operation.signature);
  Terms terms{.across = {start.attempt, start.sequence, key},
              .within = {++starts_, 0, key},
              .rank = position_.rank,
              .weight = start.weight};
  for (const Place* place : places) {
    if (place->addresses.empty()) throw PeerError("the coordinator sent an island with no ranks");
    if (place->id == position_.island) terms.self = terms.parties.size();
    terms.parties.push_back(
        {place->id, place->layout, static_cast<uint32_t>(place->addresses.size())});
    terms.shares.push_back(place->share);
  }
  return terms;
}

void Engine::start(const Start& start) {
  drop_attempt();
  const Job& job = jobs_.at(0);
  ballot_ = start.ballot;
  if (!start.alone) across_ = std::max(across_, std::pair(start.attempt, start.sequence));
  Summand* summand = nullptr;
  if (job.operation.kind == OpKind::call) {
    summand = &call_.emplace(job.call, static_cast<uint32_t>(position_.siblings.size()), pool_);
  } else {
    if (!tiling_) throw PeerError("the coordinator began a round without this island's layout");
    transfers_.on_round_start();
    const auto& state = transfers_.state();
    const auto fragment = transfers_.lineage().round % state->holding()->rules.fragments;
    summand = &round_.emplace(state, tiling_, static_cast<uint32_t>(fragment), job.weights,
                              start.weight == 0 ? 0.0F : static_cast<float>(start.scale), pool_);
  }
  exchange_ = std::make_shared<Exchange>(loop_, links_, pool_, *summand, terms_of(start),
                                         [this] { on_complete(); });
  links_.measure(false);  // Bytes from before do not belong in the first window.
  exchange_->start();
  links_.resume();
}

void Engine::on_complete() {
  Done done{.ballot = ballot_};
  if (round_) {
    // What the caller digested is gone once the island has adopted another state.
    done.digest = round_->digest() + (result_.adopted ? 0 : jobs_.front().digest);
    done.finite = std::isfinite(round_->squares());
    done.squares = done.finite ? round_->squares() : 0;
  }
  tell_leader_(done);
}

void Engine::finish(const Outcome& outcome) {
  const Job job = jobs_.at(0);  // It stays queued, so that an exception here still ends its wait.
  Result result = std::exchange(result_, {});
  result.outcome = outcome;
  if (job.operation.kind == OpKind::join) result.places = view_.places;
  const bool committed = outcome.error.empty() && outcome.ballot != 0;
  if (committed && outcome.ballot != ballot_) throw std::logic_error("a commit of another ballot");
  const bool weighty = std::ranges::any_of(outcome.contributors, &Contributor::weight);
  if (committed && round_) {
    Update update = round_->update(exchange_->results());
    update.from = transfers_.lineage().id;
    update.to = outcome.state.id;
    update.moves = weighty;
    result.update = std::move(update);
  } else if (committed && weighty) {
    call_.value().apply(exchange_->results());
  } else if (committed) {
    result.outcome.error = "the root of " + job.operation.signature + " has been lost";
  }
  if (job.operation.kind != OpKind::call && outcome.error.empty()) {
    transfers_.on_finish(outcome.state, result.update);
  }
  drop_attempt();
  snapshot_asked_ = false;
  links_.end_operation();
  breaks_.end_operation();
  jobs_.pop_front();
  begin_next();
  job.ticket->complete(std::move(result));
}

void Engine::halt(const std::string& reason) {
  failure_ = reason;
  drop_attempt();
  transfers_.stop_fetching();
  view_ = {};
  links_.want({});
  board_.post([&](Bulletin& bulletin) {
    bulletin.failure = reason;
    bulletin.busy = false;
  });
  for (const Job& job : std::exchange(jobs_, {})) {
    job.ticket->complete({.outcome = {.error = reason}});
  }
}

void Engine::drop_attempt() {
  exchange_.reset();
  call_.reset();
  round_.reset();
  ballot_ = 0;
}

Intake Engine::on_header(const LinkKey& from, const FrameHeader& header) {
  if (from.purpose == Purpose::transfer) return transfers_.on_header(from, header);
  if (exchange_ && exchange_->expects(from, header)) {
    return {Intake::Kind::read, exchange_->buffer_for(from, header)};
  }
  const bool stale = from.island == position_.island
                         ? header.attempt <= starts_
                         : std::pair(header.attempt, header.sequence) < across_;
  return {stale ? Intake::Kind::skip : Intake::Kind::pause, {}};
}

void Engine::on_frame(const LinkKey& from, Frame frame) {
  if (from.purpose == Purpose::transfer) {
    transfers_.on_frame(from, frame);
    report_download();
  } else if (exchange_ && exchange_->expects(from, frame.header)) {
    exchange_->on_frame(from, std::move(frame));
  }
}

void Engine::on_break(const LinkKey& link) {
  if (link.purpose == Purpose::transfer) {
    transfers_.on_break(link);
    return;
  }
  if (!jobs_.empty() && link.island != position_.island) breaks_.note(link.island, clock_now());
  if (exchange_ && exchange_->uses(link)) tell_leader_(Failed{ballot_});
}

void Engine::report_download() {
  const auto progress = transfers_.progress();
  if (progress && *progress != std::exchange(reported_, *progress)) tell_leader_(*progress);
}

void Engine::tick() {
  links_.tick();
  transfers_.tick();
  if (transfers_.fruitless_ticks() * kTick >
      round_timeout_ + (kHeartbeatsOfGrace * heartbeat_timeout_)) {
    transfers_.stop_fetching();
    throw PeerError(gave_up_on("any more of the run's state to arrive"));
  }
  report_download();
  const Time now = clock_now();
  links_.measure(exchange_ != nullptr);
  auto [unreachable, settled] = links_.health();
  unreachable.insert(breaks_.unusable().begin(), breaks_.unusable().end());
  LinkHealth health{{unreachable.begin(), unreachable.end()}, settled, accepts_};
  if (health == health_ &&
      now - pulsed_ < std::min(heartbeat_timeout_ / kBeatsPerTimeout, Time(500))) {
    return;
  }
  health_ = std::move(health);
  pulsed_ = now;
  figures_.bytes_sent = links_.bytes_sent();
  figures_.bytes_per_second = links_.bytes_per_second();
  tell_leader_(Pulse{health_, figures_});
  board_.post([&](Bulletin& bulletin) {
    bulletin.bytes_sent = figures_.bytes_sent;
    bulletin.fraction = exchange_ ? exchange_->fraction() : transfers_.fraction();
  });
}

}  // namespace zeroband
