#include "state/download.h"

#include <utility>

namespace zeroband {
namespace {

// In units of an int8 update of one chunk: about 24 MB may be on its way from each donor.
constexpr size_t kWindow = 384;
constexpr size_t kStateLoad = 8;
// Following updates comes first, while donors still have them, but must not starve the rest.
constexpr uint64_t kTurnsPerFreshChunk = 8;

}  // namespace

Download::Download(Transport& transport, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
                   RunState& into, Id base, uint64_t& requests, Sources sources)
    : transport_(transport),
      pool_(pool),
      tiling_(std::move(tiling)),
      into_(into),
      requests_(requests),
      sources_(std::move(sources)),
      entries_(tiling_->chunks().size(), {.version = base}),
      unseen_(entries_.size()),
      off_target_(entries_.size()) {}

size_t Download::index_of(const Chunk& chunk) const {
  return static_cast<size_t>(&chunk - tiling_->chunks().data());
}

Id Download::version_of(uint32_t chunk_id) const {
  const Entry& entry = entries_[index_of(*tiling_->find(chunk_id))];
  return entry.seen ? entry.version : 0;
}

double Download::fraction() const {
  return warm() ? 1 : 1 - (static_cast<double>(unseen_) / static_cast<double>(entries_.size()));
}

void Download::aim(Id target, uint64_t round) {
  target_ = target;
  round_ = round;
  stale_.clear();
  fresh_.clear();
  put_off_.clear();
  off_target_ = 0;
  for (size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    if (entry.seen && entry.version == target) {
      release(entry);  // A reply would take it past the target after it has been counted.
      continue;
    }
    ++off_target_;
    if (entry.request == 0) enqueue(index);
  }
  request_more();
}

void Download::enqueue(size_t index) { (entries_[index].seen ? stale_ : fresh_).push_back(index); }

void Download::release(Entry& entry) {
  if (std::exchange(entry.request, 0) != 0) loads_[entry.source] -= entry.load;
}

void Download::tick() {
  fruitless_ticks_ = complete() ? 0 : fruitless_ticks_ + 1;
  for (const size_t index : std::exchange(put_off_, {})) enqueue(index);
  request_more();
}

void Download::forget(const std::function<bool(const LinkKey&)>& lost) {
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].request == 0 || !lost(entries_[index].source)) continue;
    release(entries_[index]);
    put_off_.push_back(index);
  }
}

void Download::request_more() {
  for (bool asked = true; asked;) {
    const bool fresh_turn = turn_ % kTurnsPerFreshChunk == 0 && !fresh_.empty();
    asked = request_first(fresh_turn || stale_.empty() ? fresh_ : stale_);
  }
}

bool Download::request_first(std::deque<size_t>& queue) {
  if (queue.empty()) return false;
  const size_t index = queue.front();
  const Chunk& chunk = tiling_->chunks()[index];
  const std::vector<LinkKey> sources = sources_(chunk);
  if (sources.empty()) {
    queue.pop_front();
    put_off_.push_back(index);
    return true;
  }
  const LinkKey source = std::ranges::min(sources, {}, [&](auto& key) { return loads_[key]; });
  if (loads_[source] >= kWindow) return false;
  queue.pop_front();
  ++turn_;
  Entry& entry = entries_[index];
  entry.request = ++requests_;
  entry.source = source;
  entry.load = entry.seen ? 1 : kStateLoad;
  loads_[source] += entry.load;
  const auto header = FrameHeader::of(FrameType::request, TransferFields{.chunk = chunk.id,
                                                                         .tiling = tiling_->id(),
                                                                         .request = entry.request,
                                                                         .version = entry.version,
                                                                         .round = round_});
  transport_.send(source, [header] { return Frame{header, {}}; });
  return true;
}

const Chunk* Download::awaited(const LinkKey& from, const FrameHeader& header) const {
  const auto fields = header.as<TransferFields>();
  const Chunk* chunk = tiling_->find(fields.chunk);
  if (chunk == nullptr) return nullptr;
  const Entry& entry = entries_[index_of(*chunk)];
  return entry.request != 0 && entry.request == fields.request && entry.source == from ? chunk
                                                                                       : nullptr;
}

Reception Download::on_header(const LinkKey& from, const FrameHeader& header) {
  const Chunk* chunk = awaited(from, header);
  if (chunk == nullptr) return {};
  if (header.type != FrameType::later && !into_.fits(*chunk, header.type, header.length)) {
    throw PeerError("a reply of the wrong kind or length");
  }
  return {Reception::Kind::read, pool_.take(header.length)};
}

void Download::on_frame(const LinkKey& from, const Frame& frame) {
  const Chunk* chunk = awaited(from, frame.header);
  if (chunk == nullptr) return;
  const size_t index = index_of(*chunk);
  Entry& entry = entries_[index];
  if (frame.header.type == FrameType::later) {
    release(entry);
    put_off_.push_back(index);
  } else {
    const Id version = frame.header.as<TransferFields>().version;
    // If this throws, the link breaks, and the chunk is asked for again.
    into_.take(*tiling_, *chunk, {frame.header.type, version, frame.payload}, !entry.seen);
    release(entry);
    entry.version = version;
    fruitless_ticks_ = 0;
    if (!std::exchange(entry.seen, true)) --unseen_;
    if (entry.version == target_) {
      --off_target_;
    } else {
      enqueue(index);
    }
  }
  request_more();
}

}  // namespace zeroband
