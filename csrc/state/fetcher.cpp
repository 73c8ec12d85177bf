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
  if (make_blank_ && !(download_ && download_->complete())) aim();
}

void Fetcher::fetch(const Fetch& fetch, std::function<std::shared_ptr<RunState>()> make_blank) {
  fetch_ = fetch;
  make_blank_ = std::move(make_blank);
  aim();
}

// Chunks are numbered by the tiling, so a download cannot outlive it.
void Fetcher::aim() {
  if (!tiling_) return;
  if (!download_ || download_->tiling().id() != tiling_->id()) {
    download_.reset();
    into_.reset();
    into_ = make_blank_();
    const Download::Origins origins{
        context_.rank,
        [this](const Chunk& chunk) { return into_->transfer_rank(*tiling_, chunk, layout_); },
        [this](const Chunk& chunk) { return sources_of(chunk); }};
    download_.emplace(context_.transport, context_.pool, tiling_, *into_, fetch_.base, requests_,
                      origins);
  }
  download_->aim(fetch_.target, fetch_.round);
}

void Fetcher::stop() {
  download_.reset();
  into_.reset();
  make_blank_ = nullptr;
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
  if (!download_) return std::nullopt;
  // A complete download is kept through a change of tiling, and then serves the new chunks too.
  const bool same_chunks = download_->tiling().id() == tiling_->id();
  const Id partial = same_chunks ? download_->version_of(chunk.id) : 0;
  const Id version = download_->complete() ? fetch_.target : partial;
  if (version == 0 || version == have) return std::nullopt;
  std::optional<Buffer> bytes = into_->pass_on(*tiling_, chunk, context_.pool);
  if (!bytes) return std::nullopt;
  return Donation{FrameType::state, version, std::move(*bytes)};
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
