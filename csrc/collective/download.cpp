#include "collective/download.h"

#include <atomic>

namespace zeroband {
namespace {

// In units of an int8 update of one chunk: about 24 MB may be on its way from each donor.
constexpr size_t kWindow = 384;
constexpr size_t kStateLoad = 8;
// Following updates comes first, while donors still have them, but must not starve the rest.
constexpr uint64_t kTurnsPerFreshChunk = 8;

// Unique across downloads, so that a late reply to an earlier one is ignored.
uint64_t next_request() {
  static std::atomic<uint64_t> serial = 0;
  return ++serial;
}

}  // namespace

Download::Download(Links& links, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
                   Receptacle& receptacle, uint64_t base, Sources sources)
    : links_(links),
      pool_(pool),
      tiling_(std::move(tiling)),
      receptacle_(receptacle),
      sources_(std::move(sources)),
      entries_(tiling_->chunks().size(), {.state = base}),
      unseen_(entries_.size()),
      off_target_(entries_.size()) {}

size_t Download::index_of(const Chunk& chunk) const {
  return static_cast<size_t>(&chunk - tiling_->chunks().data());
}

uint64_t Download::stored_at(uint32_t chunk_id) const {
  const Entry& entry = entries_[index_of(*tiling_->find(chunk_id))];
  return entry.seen ? entry.state : 0;
}

double Download::fraction() const {
  return warm() ? 1 : 1 - (static_cast<double>(unseen_) / static_cast<double>(entries_.size()));
}

void Download::aim(uint64_t target, uint64_t round) {
  target_ = target;
  round_ = round;
  stale_.clear();
  fresh_.clear();
  put_off_.clear();
  off_target_ = 0;
  for (size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    if (entry.seen && entry.state == target) {
      release(entry);  // A reply would take it past the target after it has been counted.
      continue;
    }
    ++off_target_;
    if (entry.request == 0) enqueue(index);
  }
  pump();
}

void Download::enqueue(size_t index) { (entries_[index].seen ? stale_ : fresh_).push_back(index); }

void Download::release(Entry& entry) {
  if (std::exchange(entry.request, 0) != 0) loads_[entry.source] -= entry.load;
}

void Download::tick() {
  fruitless_ticks_ = complete() ? 0 : fruitless_ticks_ + 1;
  for (const size_t index : std::exchange(put_off_, {})) enqueue(index);
  pump();
}

void Download::forget(const std::function<bool(const LinkKey&)>& lost) {
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].request == 0 || !lost(entries_[index].source)) continue;
    release(entries_[index]);
    put_off_.push_back(index);
  }
}

void Download::pump() {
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
  entry.request = next_request();
  entry.source = source;
  entry.load = entry.seen ? 1 : kStateLoad;
  loads_[source] += entry.load;
  const FrameHeader header{FrameType::request, 0,           chunk.id, 0, tiling_->id(),
                           entry.request,      entry.state, round_};
  links_.send(source, [header] { return Frame{header, {}}; });
  return true;
}

const Chunk* Download::awaited(const LinkKey& from, const FrameHeader& header) const {
  const Chunk* chunk = tiling_->find(header.chunk);
  if (chunk == nullptr) return nullptr;
  const Entry& entry = entries_[index_of(*chunk)];
  return entry.request != 0 && entry.request == header.sequence && entry.source == from ? chunk
                                                                                        : nullptr;
}

Intake Download::on_header(const LinkKey& from, const FrameHeader& header) {
  const Chunk* chunk = awaited(from, header);
  if (chunk == nullptr) return {};
  if (header.type != FrameType::later && !receptacle_.fits(*chunk, header.type, header.length)) {
    throw PeerError("a reply of the wrong kind or length");
  }
  return {Intake::Kind::read, pool_.take(header.length)};
}

void Download::on_frame(const LinkKey& from, const Frame& frame) {
  const Chunk* chunk = awaited(from, frame.header);
  if (chunk == nullptr) return;
  const size_t index = index_of(*chunk);
  Entry& entry = entries_[index];
  release(entry);
  if (frame.header.type == FrameType::later) {
    put_off_.push_back(index);
  } else {
    if (frame.header.type == FrameType::state) {
      receptacle_.store(*chunk, frame.payload);
    } else {
      receptacle_.advance(*chunk, frame.payload, !entry.seen);
    }
    entry.state = frame.header.key;
    fruitless_ticks_ = 0;
    if (!std::exchange(entry.seen, true)) --unseen_;
    if (entry.state == target_) {
      --off_target_;
    } else {
      enqueue(index);
    }
  }
  pump();
}

}  // namespace zeroband
