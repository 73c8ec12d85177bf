#include "runtime/data_plane.h"

#include "runtime/routes.h"

namespace zeroband {
namespace {

// A download that gets nowhere is given up this many heartbeat timeouts after the round timeout.
// The island's own deadline comes first, because it can name what blocks it.
constexpr int kHeartbeatsOfGrace = 5;

}  // namespace

Request request_for(Call call) {
  Operation operation{.kind = OpKind::call,
                      .signature = call.signature(),
                      .weight = call.contributes() ? 1U : 0U,
                      .yields = !call.purpose.empty(),
                      .excuses = call.excuses};
  return {.operation = std::move(operation), .call = std::move(call)};
}

DataPlane::DataPlane(SessionConfig config, Transport& transport, Executor& executor,
                     StatusCell& status, std::function<void(RankMessage)> tell_rank_zero)
    : config_(std::move(config)),
      transport_(transport),
      status_(status),
      tell_rank_zero_(std::move(tell_rank_zero)),
      monitor_(transport, Time(config_.profile.heartbeat_timeout_ms)),
      rounds_({transport, executor, pool_, config_.profile.id, config_.rank},
              [this] { requests_.front().work->ask_for_snapshot(); }),
      calls_({transport, executor, pool_, config_.profile.id, config_.rank},
             static_cast<uint32_t>(config_.siblings.size())) {
  transport_.listen(
      {[this](const LinkKey& from, const FrameHeader& header) { return on_header(from, header); },
       [this](const LinkKey& from, Frame frame) { on_frame(from, std::move(frame)); },
       [this](const LinkKey& link) { on_break(link); }});
}

void DataPlane::prepare_for_calls() {
  if (!std::exchange(makes_calls_, true)) update_links();
}

void DataPlane::attach(std::shared_ptr<Mode> mode, StateVersion version) {
  rounds_.attach(std::move(mode), std::move(version));
  update_links();
}

void DataPlane::submit(Request request) {
  if (failure_) return request.work->complete({.outcome = {.error = failure_}});
  requests_.push_back(std::move(request));
  tell_operations();
  if (requests_.size() == 1) post_queue();
}

void DataPlane::release(const std::shared_ptr<Work>& work) {
  for (Request& request : requests_) request.held = request.held && request.work != work;
  tell_operations();
}

void DataPlane::tell_operations() {
  for (Request& request : requests_) {
    if (request.held) return;
    if (!std::exchange(request.told, true)) tell_rank_zero_(request.operation);
  }
}

void DataPlane::provide_snapshot(const std::shared_ptr<Work>& work, const Buffer& snapshot) {
  if (!requests_.empty() && requests_.front().work == work) rounds_.provide_snapshot(snapshot);
}

void DataPlane::post_queue() {
  status_.post([&](Status& status) {
    status.busy = !requests_.empty();
    status.operations += requests_.empty() ? 0 : 1;
    status.bytes_sent = transport_.bytes_sent();
    status.bytes_per_second = transport_.bytes_per_second();
    status.fraction = 0;
  });
}

void DataPlane::on_directive(Directive directive) {
  if (failure_) return;
  std::visit(Overloaded{
                 [&](View& view) { on_view(std::move(view)); },
                 [&](const Start& order) { start(order); },
                 [&](const Fetch& order) {
                   calls_.drop();
                   rounds_.fetch(order);
                   report_download();
                 },
                 [&](const Adopt& order) {
                   rounds_.adopt(order.state);
                   status_.post([](Status& status) { status.adoptions += 1; });
                 },
                 [&](const Finish& order) { finish(order); },
                 [&](const Halt& order) { halt(order.reason); },
                 [&](Event& event) { status_.log(std::move(event)); },
                 [&](const Checksum& total) {
                   status_.post([&](Status& status) { status.checksum = total; });
                 },
                 [&](const Landing& landing) { status_.post_landing(landing); },
                 [&](const Notice& notice) {
                   status_.post([&](Status& status) {
                     (notice.within_island ? status.waiting_within_island : status.waiting) =
                         notice.waiting;
                   });
                 },
             },
             directive);
}

void DataPlane::on_view(View view) {
  if (view.layouts.size() == view.layout_ids.size()) {
    layouts_.clear();
    for (size_t i = 0; i < view.layouts.size(); ++i) {
      layouts_[view.layout_ids[i]] = std::move(view.layouts[i]);
    }
  }
  view.layouts.clear();
  for (Event& event : std::exchange(view.events, {})) status_.log(std::move(event));
  // An attempt from an older view is not dropped here: it may have committed, and this rank then
  // needs its results. But frames of any other old attempt can now be skipped.
  rounds_.reducer().skip_to({view.attempt, view.sequence});
  calls_.reducer().skip_to({view.attempt, view.sequence});
  view_ = std::make_shared<View>(std::move(view));
  update_links();
  transport_.resume();
  status_.post_view(view_);
}

void DataPlane::update_links() {
  if (failure_) return;
  rounds_.on_view(*view_, layouts_);
  transport_.use_relays(relays_in(*view_, config_));
  transport_.want(links_needed(*view_, config_, makes_calls_, rounds_.mode(), rounds_.tiling()));
}

void DataPlane::start(const Start& start) {
  const Request& request = requests_.at(start.concurrent() ? 1 : 0);
  if (!start.concurrent()) transport_.begin_measuring();
  if (request.operation.kind == OpKind::call) {
    if (!start.alone) rounds_.reducer().skip_to({start.position.attempt, start.position.sequence});
    calls_.start(start, *view_, request.call, tell_rank_zero_);
  } else {
    calls_.drop();
    calls_.reducer().skip_to(start.position);
    rounds_.start(start, *view_, request.input, tell_rank_zero_);
  }
  transport_.resume();
}

void DataPlane::finish(const Finish& finish) {
  const size_t index = finish.concurrent ? 1 : 0;
  // It stays queued until the end, so that an exception here still ends its wait.
  const Request& request = requests_.at(index);
  Result result{.outcome = finish.outcome};
  if (request.operation.kind == OpKind::call) {
    result.outcome.error = calls_.finish(finish.outcome, request.call);
  } else {
    calls_.drop();
    result.round = rounds_.finish(finish.outcome);
    if (request.operation.kind == OpKind::join) result.islands = view_->islands;
  }
  const std::shared_ptr<Work> work = request.work;
  requests_.erase(requests_.begin() + static_cast<ptrdiff_t>(index));
  if (!finish.concurrent) {
    transport_.end_measuring();
    monitor_.end_operation();
    post_queue();
  }
  work->complete(std::move(result));
}

void DataPlane::halt(const Reason& reason) {
  failure_ = reason;
  calls_.drop();
  rounds_.drop();
  transport_.want({});
  status_.post([&](Status& status) {
    status.failure = reason;
    status.busy = false;
  });
  for (const Request& request : std::exchange(requests_, {})) {
    request.work->complete({.outcome = {.error = reason}});
  }
}

Reducer& DataPlane::reducer_for(const LinkKey& link) {
  return link.purpose == Purpose::call ? calls_.reducer() : rounds_.reducer();
}

Reception DataPlane::on_header(const LinkKey& from, const FrameHeader& header) {
  if (from.purpose == Purpose::transfer) return rounds_.on_transfer_header(from, header);
  return reducer_for(from).on_header(from, header);
}

void DataPlane::on_frame(const LinkKey& from, Frame frame) {
  if (from.purpose != Purpose::transfer) return reducer_for(from).on_frame(from, std::move(frame));
  rounds_.fetcher().on_frame(from, frame);
  report_download();
}

void DataPlane::on_break(const LinkKey& link) {
  if (link.purpose == Purpose::transfer) return rounds_.fetcher().on_break(link);
  if (!requests_.empty() && link.island != config_.profile.id) monitor_.on_break(link.island, now_);
  if (const Reducer& reducer = reducer_for(link); reducer.uses(link)) {
    tell_rank_zero_(Failed{reducer.ballot()});
  }
}

void DataPlane::report_download() {
  const auto progress = rounds_.fetcher().progress();
  if (progress && *progress != std::exchange(reported_, *progress)) tell_rank_zero_(*progress);
}

void DataPlane::check_download() {
  Fetcher& fetcher = rounds_.fetcher();
  const Profile& profile = config_.profile;
  const Time limit =
      Time(profile.round_timeout_ms) + (kHeartbeatsOfGrace * Time(profile.heartbeat_timeout_ms));
  const bool fruitless = fetcher.fruitless_ticks() * kTick > limit;
  if (!fruitless && fetcher.losing_ticks() * kTick <= limit) return;
  fetcher.stop();
  if (fruitless) {
    const bool pauses = rounds_.mode()->model()->offer.pause_for_joins;
    throw PeerError(gave_up_on({"any more of the run's state to arrive"}).text +
                    (pauses ? ". In ddp and dpu modes it is sent only while the others are in a "
                              "step: if they pause for that long, raise the timeout here"
                            : ""));
  }
  throw PeerError(
      "this island cannot catch up: the run makes updates faster than its link brings them. Send "
      "less with a larger ZEROBAND_SYNC_EVERY or ZEROBAND_CODEC=int4, or raise "
      "ZEROBAND_ROUND_TIMEOUT at every island, so that the run waits for this link");
}

void DataPlane::tick(Time now) {
  now_ = now;
  const Reducer& reducer = rounds_.reducer().running() ? rounds_.reducer() : calls_.reducer();
  transport_.tick(reducer.running());
  Fetcher& fetcher = rounds_.fetcher();
  fetcher.tick();
  check_download();
  report_download();
  std::optional<Heartbeat> heartbeat = monitor_.tick(now);
  if (!heartbeat) return;
  heartbeat->metrics.fetched = fetcher.fraction();
  status_.post([&](Status& status) {
    status.bytes_sent = heartbeat->metrics.bytes_sent;
    status.fraction = reducer.running() ? reducer.fraction() : fetcher.fraction();
  });
  tell_rank_zero_(std::move(*heartbeat));
}

}  // namespace zeroband
