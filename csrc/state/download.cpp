#include "state/download.h"

#include <utility>

namespace zeroband {
namespace {

// In units of an int8 update of one chunk: about 24 MB may be on its way from each donor.
constexpr size_t kWindow = 384;
constexpr size_t kStateLoad = 8;
// Following updates comes first, while donors still have them, but must not starve the rest.
constexpr uint64_t kTurnsPerFreshChunk = 8;
// Requests that each queue may make at a tick, whatever became of the last ones.
constexpr size_t kAllowanceAtTick = 4;
// To gain on the run, a download must get this many times a round's update for each round.
constexpr double kQuota = 4.0 / 3;
// Factors for that quota once every chunk has come: at first, and for each further round.
constexpr double kFirstUrgency = 1.25;
constexpr double kUrgencyGrowth = 1.05;
// The run does not wait in a download's first round, nor just after its coordinator has changed.
constexpr double kRoundsOfSlack = 2;

}  // namespace

Download::Download(Transport& transport, BufferPool& pool, std::shared_ptr<const Tiling> tiling,
                   RunState& into, Id base, uint64_t& requests, Origins origins)
    : transport_(transport),
      pool_(pool),
      tiling_(std::move(tiling)),
      into_(into),
      requests_(requests),
      origins_(std::move(origins)) {
  for (const Chunk& chunk : tiling_->chunks()) {
    if (into_.keeps(*tiling_, chunk)) kept_.push_back(entries_.size());
    entries_.push_back({.supplier = origins_.supplier(chunk), .version = base});
  }
  unseen_ = off_target_ = kept_.size();
}

void Download::expect_rounds(CodecId codec, uint32_t per_period) {
  round_bytes_ = 0;
  for (const Chunk& chunk : tiling_->chunks()) {
    if (is_remote(entries_[index_of(chunk)])) round_bytes_ += into_.update_bytes(chunk, codec);
  }
  round_bytes_ /= std::max(per_period, 1U);
}

size_t Download::index_of(const Chunk& chunk) const {
  return static_cast<size_t>(&chunk - tiling_->chunks().data());
}

Id Download::version_of(uint32_t chunk_id) const {
  const Entry& entry = entries_[index_of(*tiling_->find(chunk_id))];
  return entry.seen ? entry.version : 0;
}

double Download::fraction() const {
  if (unseen_ == 0) return 1;
  return 1 - (static_cast<double>(unseen_) / static_cast<double>(kept_.size()));
}

// On a slow link, the chunks that arrive side by side can hold several rounds' bytes. The run must
// not wait until they are whole.
double Download::arriving() const {
  size_t bytes = 0;
  for (const LinkKey& donor : donors_) bytes += transport_.bytes_arriving(donor);
  return static_cast<double>(bytes);
}

bool Download::lagging() const {
  return remote() && received_ + arriving() < kQuota * urgency_ * round_bytes_;
}

void Download::count_rounds(uint64_t rounds) {
  const double added = static_cast<double>(rounds) * round_bytes_;
  deficit_ = remote() ? std::max(0.0, deficit_ + added - received_ - arriving()) : 0;
  received_ = -arriving();
  // Rounds differ in size, so an average quota could leave some rank a little behind in each.
  if (unseen_ == 0) urgency_ = std::max(kFirstUrgency, kUrgencyGrowth * urgency_);
}

void Download::aim(Id target, uint64_t round) {
  if (target != target_) count_rounds(round - std::min(round, round_));
  target_ = target;
  round_ = round;
  queues_.clear();
  off_target_ = remote_off_target_ = 0;
  for (const size_t index : kept_) {
    Entry& entry = entries_[index];
    if (entry.seen && entry.version == target) {
      release(entry);  // A reply would take it past the target after it has been counted.
      continue;
    }
    ++off_target_;
    if (is_remote(entry)) ++remote_off_target_;
    if (entry.request != 0) continue;
    Queue& queue = queue_of(entry);
    queue.chunks.push_back(index);
    queue.allowance = kWindow;
  }
  request_more();
}

Download::Queue& Download::queue_of(const Entry& entry) {
  Queues& queues = queues_[entry.supplier];
  return entry.seen ? queues.stale : queues.fresh;
}

void Download::release(Entry& entry) {
  if (std::exchange(entry.request, 0) != 0) loads_[entry.source] -= entry.load;
}

void Download::tick() {
  fruitless_ticks_ = complete() ? 0 : fruitless_ticks_ + 1;
  const bool losing = remote() && deficit_ - received_ - arriving() > kRoundsOfSlack * round_bytes_;
  losing_ticks_ = losing ? losing_ticks_ + 1 : 0;
  for (auto& [supplier, queues] : queues_) {
    for (Queue* queue : {&queues.stale, &queues.fresh}) {
      queue->allowance = std::max(queue->allowance, kAllowanceAtTick);
    }
  }
  request_more();
}

void Download::forget(const std::function<bool(const LinkKey&)>& lost) {
  for (const size_t index : kept_) {
    Entry& entry = entries_[index];
    if (entry.request == 0 || !lost(entry.source)) continue;
    release(entry);
    queue_of(entry).chunks.push_front(index);
  }
}

void Download::request_more() {
  for (auto& [supplier, queues] : queues_) {
    const auto is_open = [](const Queue& queue) {
      return !queue.chunks.empty() && queue.allowance > 0;
    };
    for (; is_open(queues.stale) || is_open(queues.fresh); ++queues.turn) {
      const bool fresh_turn = queues.turn % kTurnsPerFreshChunk == 0 && is_open(queues.fresh);
      if (!request_first(fresh_turn || !is_open(queues.stale) ? queues.fresh : queues.stale)) break;
    }
  }
}

// False if the sources have their hands full.
bool Download::request_first(Queue& queue) {
  const size_t index = queue.chunks.front();
  const Chunk& chunk = tiling_->chunks()[index];
  const std::vector<LinkKey> sources = origins_.sources(chunk);
  const auto source = std::ranges::min_element(sources, {}, [&](auto& key) { return loads_[key]; });
  if (source != sources.end() && loads_[*source] >= kWindow) return false;
  queue.chunks.pop_front();
  --queue.allowance;
  if (source == sources.end()) {
    queue.chunks.push_back(index);
    return true;
  }
  Entry& entry = entries_[index];
  entry.request = ++requests_;
  entry.source = *source;
  if (is_remote(entry)) donors_.insert(*source);
  entry.load = entry.seen ? 1 : kStateLoad;
  loads_[*source] += entry.load;
  const auto header = FrameHeader::of(FrameType::request, TransferFields{.chunk = chunk.id,
                                                                         .tiling = tiling_->id(),
                                                                         .request = entry.request,
                                                                         .version = entry.version,
                                                                         .round = round_});
  transport_.send(*source, [header] { return Frame{header, {}}; });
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
  if (frame.header.type == FrameType::later) {
    // A supplier fetches its chunks in this same order, so this is the next that it will have.
    Entry& entry = entries_[index_of(*chunk)];
    release(entry);
    queue_of(entry).chunks.push_front(index_of(*chunk));
    queue_of(entry).allowance = 0;
  } else {
    take(*chunk, frame);
  }
  request_more();
}

void Download::take(const Chunk& chunk, const Frame& frame) {
  Entry& entry = entries_[index_of(chunk)];
  const Id version = frame.header.as<TransferFields>().version;
  // If this throws, the link breaks, and the chunk is asked for again.
  into_.take(*tiling_, chunk, {frame.header.type, version, frame.payload}, !entry.seen);
  release(entry);
  queue_of(entry).allowance += 2;
  entry.version = version;
  fruitless_ticks_ = 0;
  if (is_remote(entry)) received_ += static_cast<double>(frame.payload.size());
  if (!std::exchange(entry.seen, true)) --unseen_;
  if (entry.version != target_) return queue_of(entry).chunks.push_back(index_of(chunk));
  --off_target_;
  if (is_remote(entry)) --remote_off_target_;
}

}  // namespace zeroband
