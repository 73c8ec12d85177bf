#include "diloco/round_runner.h"

#include <cmath>
#include <utility>

#include "state/donor.h"

namespace zeroband {

RoundRunner::RoundRunner(RankContext context, std::function<void()> ask_for_snapshot)
    : context_(context),
      ask_for_snapshot_(std::move(ask_for_snapshot)),
      fetcher_(context),
      reducer_(context, Purpose::round) {}

void RoundRunner::attach(std::shared_ptr<Mode> mode, StateVersion version) {
  fetcher_.stop();
  fetched_.reset();
  mode_ = std::move(mode);
  version_ = std::move(version);
  mode_->start_at(version_.id);
  tiling_.reset();
}

void RoundRunner::on_view(const View& view, const std::map<Id, Layout>& layouts) {
  if (std::exchange(tiled_, view.layout_ids) != view.layout_ids) tiling_.reset();
  anyone_behind_ = std::ranges::any_of(view.islands, [](const IslandView& island) {
    return island.behind || island.role == Role::joining;
  });
  if (!mode_) return;
  const LocalModel& model = *mode_->model();
  if (!tiling_ && view.find(context_.island) != nullptr && layouts.contains(model.layout_id)) {
    for (const auto& [id, layout] : layouts) validate(model.offer.model, layout);
    tiling_ = std::make_shared<Tiling>(model.offer.model, layouts, model.layout_id, model.rank);
  }
  fetcher_.on_view(view, tiling_, model.layout_id);
}

void RoundRunner::start(const Start& start, const View& view, const RoundInput& input,
                        std::function<void(Done)> on_done) {
  if (!tiling_) throw PeerError("the coordinator began a round without this island's layout");
  drop();
  if (!anyone_behind_) mode_->forget_updates();
  plan_ = start.plan;
  reduction_ = std::make_shared<RoundReduction>(
      mode_, tiling_, plan_,
      RoundReduction::Codecs{codec_of(plan_.codec_up), codec_of(plan_.codec_down)}, input.given,
      start.weight == 0 ? 0.0F : static_cast<float>(start.scale), context_.pool);
  // What the script digested is gone once the island has adopted another state.
  const Id digest = output_.adopted ? 0 : input.digest;
  const Id seal = plan_.probe != 0 ? 0 : mode_->seal_of(plan_);
  reducer_.start(
      start, view, "", reduction_,
      [ballot = start.ballot, digest, seal, sharers = mode_->sharers(), reduction = reduction_,
       on_done = std::move(on_done)](Summary summary) {
        const bool finite = std::isfinite(summary.squares);
        Sums sums = reduction->sums();
        // Another island's values may be the ones that are not finite, and JSON has no NaN.
        if (!std::isfinite(sums.mean_squares + sums.codec_squares)) sums = {sums.values};
        on_done({.ballot = ballot,
                 .digest = summary.digest + digest,
                 .squares = finite ? summary.squares : 0,
                 .finite = finite,
                 .altered = sharers->add_up(ballot, summary.own_digest).value_or(seal) != seal,
                 .imbalance = summary.imbalance,
                 .sums = sums});
      });
}

void RoundRunner::fetch(const Fetch& fetch) {
  reducer_.drop();
  reduction_.reset();
  fetcher_.fetch(fetch, [this] {
    fetched_.reset();  // First, so that two are never held at once.
    return fetched_ = mode_->blank();
  });
}

void RoundRunner::adopt(const StateVersion& version) {
  if (!fetcher_.progress().value_or(Fetched()).complete) {
    throw std::logic_error("adopting half a state");
  }
  output_.snapshot = fetched_->complete();
  output_.adopted = mode_ = fetched_;
  version_ = version;
  mode_->start_at(version_.id);
  drop();
}

RoundOutput RoundRunner::finish(const Outcome& outcome) {
  RoundOutput output = std::exchange(output_, {});
  if (!outcome.error && outcome.ballot != 0) {
    std::vector<Buffer> results = reducer_.results(outcome.ballot);
    output.update = {
        .tiling = reduction_->tiling(), .plan = plan_, .from = version_.id, .to = outcome.state.id};
    if (outcome.plan) {
      output.update->plan.lr = outcome.plan->lr;
      output.update->plan.momentum = outcome.plan->momentum;
    }
    if (outcome.has_weight()) {
      output.update->chunks = reduction_->all_chunks();
      output.update->residuals = reduction_->residuals();
      output.update->results = reduction_->spread(std::move(results));
    }
  }
  if (!outcome.error) {
    version_ = outcome.state;
    mode_->on_commit(output.update);
  }
  snapshot_asked_ = false;
  drop();
  return output;
}

void RoundRunner::drop() {
  reducer_.drop();
  reduction_.reset();
  fetcher_.stop();
  fetched_.reset();
}

void RoundRunner::provide_snapshot(const Buffer& snapshot) {
  // The script has not seen an adopted state yet, so what it has packed is of the one before.
  if (!output_.adopted) mode_->provide_snapshot(snapshot);
}

Reception RoundRunner::on_transfer_header(const LinkKey& from, const FrameHeader& header) {
  if (header.type != FrameType::request) return fetcher_.on_header(from, header);
  reply_to_request(
      context_.transport, from, header,
      [this](const LinkKey& to, const TransferFields& asked) { return answer(to, asked); });
  return {};
}

std::optional<Donation> RoundRunner::answer(const LinkKey& from, const TransferFields& request) {
  const bool same_tiling = tiling_ && tiling_->id() == request.tiling;
  const Chunk* chunk = same_tiling ? tiling_->find(request.chunk) : nullptr;
  if (chunk == nullptr || !mode_->keeps(*tiling_, *chunk)) return std::nullopt;
  if (from.island == context_.island) return fetcher_.pass_on(*chunk, request.version);
  if (fetcher_.fetching() || version_.round < request.round || version_.id == request.version) {
    return std::nullopt;
  }
  // Only within a round does the script stand still at the committed version.
  if (mode_->lacks_snapshot() && reducer_.running() && !std::exchange(snapshot_asked_, true)) {
    ask_for_snapshot_();
  }
  return mode_->donate(*tiling_, *chunk, request.version, version_.id, context_.pool);
}

}  // namespace zeroband
