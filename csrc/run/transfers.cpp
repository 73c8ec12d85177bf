#include "run/transfers.h"

namespace zeroband {
namespace {

constexpr size_t kMaxQueuedReplies = 4096;
constexpr size_t kMaxLoggedRounds = 1024;
// Weights and optimizer state, for each value of a full chunk.
constexpr size_t kMaxSnapshotPartBytes = 64 * kChunkValues;

}  // namespace

Transfers::Transfers(Links& links, BufferPool& pool, Id island,
                     std::function<void()> ask_for_snapshot)
    : links_(links), pool_(pool), island_(island), ask_for_snapshot_(std::move(ask_for_snapshot)) {}

void Transfers::attach(std::shared_ptr<OuterState> state, Lineage lineage) {
  stop_fetching();
  state_ = std::move(state);
  lineage_ = std::move(lineage);
  tiling_.reset();
  log_.clear();
}

void Transfers::on_view(const View& view, std::shared_ptr<const Tiling> tiling) {
  tiling_ = std::move(tiling);
  donors_.clear();
  anyone_behind_ = false;
  for (const Place& place : view.places) {
    anyone_behind_ = anyone_behind_ || place.behind || place.role == Role::joining;
    if (place.role == Role::active && !place.behind && place.id != island_ && tiling_ &&
        tiling_->knows(place.layout)) {
      donors_.push_back({place.id, place.layout});
    }
  }
  if (!download_) return;
  download_->forget([&](const LinkKey& link) {
    return link.island != island_ &&
           std::ranges::find(donors_, link.island, &Party::island) == donors_.end();
  });
  if (!download_->complete()) restart_download();
}

void Transfers::on_round_start() {
  stop_fetching();
  if (!anyone_behind_) log_.clear();
}

void Transfers::on_finish(const Lineage& lineage, const std::optional<Update>& update) {
  stop_fetching();
  snapshot_.reset();
  lineage_ = lineage;
  if (!update || !holding().rules.outer_step) return;
  log_.push_back(*update);
  // Beyond the size of the state itself, sending the state is cheaper.
  size_t bytes = 0;
  for (const Update& logged : log_) bytes += logged.results.bytes.size();
  while (log_.size() > kMaxLoggedRounds ||
         (log_.size() > 1 && bytes > 2 * state_->anchor().size())) {
    bytes -= log_.front().results.bytes.size();
    log_.pop_front();
  }
}

void Transfers::fetch(const Fetch& fetch) {
  fetch_ = fetch;
  restart_download();
}

// Chunks are numbered by the tiling, so a download cannot outlive it.
void Transfers::restart_download() {
  if (!tiling_) return;
  if (!download_ || download_->tiling().id() != tiling_->id()) {
    if (!shadow_) shadow_ = std::make_shared<OuterState>(state_->holding());
    snapshot_parts_.clear();
    download_.emplace(links_, pool_, tiling_, static_cast<Receptacle&>(*this), fetch_.base,
                      [this](const Chunk& chunk) { return sources_of(chunk); });
  }
  download_->aim(fetch_.target, fetch_.round);
}

void Transfers::adopt(const Lineage& lineage, Result& result) {
  if (!download_ || !download_->complete()) throw std::logic_error("adopting half a state");
  if (!holding().rules.outer_step) {
    size_t size = 0;
    for (const auto& [id, part] : snapshot_parts_) size += part.size();
    const Buffer whole = Buffer::allocate(size);
    std::byte* next = whole.data();
    for (const auto& [id, part] : snapshot_parts_)
      next = std::copy_n(part.data(), part.size(), next);
    result.snapshot = snapshot_ = whole;
  }
  result.adopted = state_ = shadow_;
  state_->set_id(lineage.id);
  lineage_ = lineage;
  log_.clear();
  stop_fetching();
}

void Transfers::stop_fetching() {
  download_.reset();
  shadow_.reset();
  snapshot_parts_.clear();
}

void Transfers::tick() {
  if (download_) download_->tick();
}

std::optional<Fetched> Transfers::progress() const {
  if (!download_) return std::nullopt;
  return Fetched{fetch_.serial, download_->warm(), download_->complete()};
}

std::vector<LinkKey> Transfers::sources_of(const Chunk& chunk) const {
  const Tiling& tiling = download_->tiling();
  const bool tiled = holding().rules.outer_step;
  const uint32_t holder = tiling.holder(chunk, holding().layout_id);
  std::vector<LinkKey> sources;
  if (tiled && holder != holding().rank) {
    sources.push_back({island_, holder, Purpose::transfer});  // Each value crosses the link once.
  } else {
    for (const Party& donor : donors_) {
      if (!tiling.knows(donor.layout)) continue;
      sources.push_back({donor.island, tiled ? tiling.holder(chunk, donor.layout) : holding().rank,
                         Purpose::transfer});
    }
  }
  std::erase_if(sources, [&](const LinkKey& link) { return !links_.up(link); });
  return sources;
}

bool Transfers::fits(const Chunk& chunk, FrameType type, size_t length) const {
  if (!holding().rules.outer_step) {
    return type == FrameType::state && length <= kMaxSnapshotPartBytes;
  }
  if (type == FrameType::state) return length == OuterState::transit_bytes(chunk);
  return type == FrameType::updates && length <= OuterState::transit_bytes(chunk) &&
         length % wire_bytes_of(chunk, holding().rules.codec) == 0;
}

void Transfers::store(const Chunk& chunk, const Buffer& state) {
  if (holding().rules.outer_step) {
    shadow_->write(download_->tiling(), chunk, state);
  } else {
    snapshot_parts_[chunk.id] = state;
  }
}

void Transfers::advance(const Chunk& chunk, const Buffer& updates, bool from_base) {
  if (from_base) shadow_->copy_from(*state_, download_->tiling(), chunk);
  const size_t each = wire_bytes_of(chunk, holding().rules.codec);
  for (size_t offset = 0; offset < updates.size(); offset += each) {
    shadow_->apply(download_->tiling(), chunk, updates.data() + offset, {});
  }
}

Intake Transfers::on_header(const LinkKey& from, const FrameHeader& header) {
  if (header.type != FrameType::request) {
    return download_ ? download_->on_header(from, header) : Intake();
  }
  if (links_.queued(from) > kMaxQueuedReplies) throw PeerError("too many requests");
  links_.send(from, [this, from, header] { return reply_to(from, header); });
  return {};
}

void Transfers::on_frame(const LinkKey& from, const Frame& frame) {
  if (download_) download_->on_frame(from, frame);
}

void Transfers::on_break(const LinkKey& link) {
  if (download_) download_->forget([&](const LinkKey& source) { return source == link; });
}

}  // namespace zeroband
