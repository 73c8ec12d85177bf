#include "state/fetcher.h"

namespace zeroband {

void Fetcher::on_view(const View& view, std::shared_ptr<const Tiling> tiling, Id layout) {
  tiling_ = std::move(tiling);
  layout_ = layout;
  donors_.clear();
  for (const IslandView& island : view.islands) {
    if (island.can_donate() && island.id != context_.island && tiling_ &&
        tiling_->knows(island.layout)) {
      donors_.push_back({island.id, island.layout});
    }
  }
  // During a hand-over a view may have no state for a moment, while the donors' replies still come.
  if (download_ && tiling_) {
    download_->forget([&](const LinkKey& link) {
      return link.island != context_.island &&
             std::ranges::find(donors_, link.island, &Participant::island) == donors_.end();
    });
  }
  if (is_current() && !download_->complete()) download_->aim(fetch_.target, fetch_.round);
}

bool Fetcher::is_current() const {
  return download_ && tiling_ && download_->tiling().id() == tiling_->id();
}

// Chunks are numbered by the tiling, so a download cannot go on under another. Only this begins
// one, and so all of an island's ranks begin the same downloads.
void Fetcher::fetch(const Fetch& fetch,
                    const std::function<std::shared_ptr<RunState>()>& make_blank) {
  if (!tiling_) throw PeerError("the coordinator began a download without this island's layout");
  fetch_ = fetch;
  if (!is_current()) {
    stop();
    into_ = make_blank();
    const Download::Origins origins{
        context_.rank,
        [this](const Chunk& chunk) { return into_->transfer_rank(*tiling_, chunk, layout_); },
        [this](const Chunk& chunk) { return sources_of(chunk); }};
    download_.emplace(context_.transport, context_.pool, tiling_, *into_, fetch_.base, requests_,
                      origins);
  }
  download_->aim(fetch_.target, fetch_.round);
  download_->expect_rounds(fetch_.codec, fetch_.rounds_per_period);
}

void Fetcher::stop() {
  download_.reset();
  into_.reset();
}

void Fetcher::tick() {
  if (download_) download_->tick();
}

std::optional<Fetched> Fetcher::progress() const {
  if (!download_) return std::nullopt;
  return Fetched{fetch_.serial, download_->remote(), download_->lagging(), download_->complete()};
}

std::vector<LinkKey> Fetcher::sources_of(const Chunk& chunk) const {
  const Tiling& tiling = download_->tiling();
  if (!tiling.knows(layout_)) return {};
  std::vector<LinkKey> sources;
  if (const uint32_t own = into_->transfer_rank(tiling, chunk, layout_); own != context_.rank) {
    // So each value crosses between islands once.
    sources.push_back({context_.island, own, Purpose::transfer});
  } else {
    for (const Participant& donor : donors_) {
      if (!tiling.knows(donor.layout)) continue;
      sources.push_back(
          {donor.island, into_->transfer_rank(tiling, chunk, donor.layout), Purpose::transfer});
    }
  }
  std::erase_if(sources, [&](const LinkKey& link) { return !context_.transport.up(link); });
  return sources;
}

std::optional<Donation> Fetcher::pass_on(const Chunk& chunk, Id have) {
  const Id version = is_current() ? download_->version_of(chunk.id) : 0;
  if (version == 0 || version == have) return std::nullopt;
  return Donation{FrameType::state, version, into_->pass_on(*tiling_, chunk, context_.pool)};
}

Reception Fetcher::on_header(const LinkKey& from, const FrameHeader& header) {
  return download_ ? download_->on_header(from, header) : Reception();
}

void Fetcher::on_frame(const LinkKey& from, const Frame& frame) {
  if (download_) download_->on_frame(from, frame);
}

void Fetcher::on_break(const LinkKey& link) {
  if (download_) download_->forget([&](const LinkKey& source) { return source == link; });
}

}  // namespace zeroband
