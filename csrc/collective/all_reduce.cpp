#include "collective/all_reduce.h"

#include <algorithm>
#include <utility>

#include "collective/shares.h"

namespace zeroband {
namespace {

// The window, in chunks. It keeps the workers busy, and is small enough for an encoded chunk to be
// still in the cache when it is sent.
constexpr size_t kEncodedAhead = 8;
constexpr size_t kLeastAheadOfALink = 2;
constexpr size_t kSumsAtOnce = 8;

}  // namespace

AllReduce::AllReduce(RankContext context, std::shared_ptr<const Reduction> reduction,
                     Attempt attempt, std::function<void(Summary)> on_complete)
    : context_(context),
      reduction_(std::move(reduction)),
      attempt_(std::move(attempt)),
      on_complete_(std::move(on_complete)),
      progress_(reduction_->chunks()),
      missing_(progress_.size()),
      tasks_(context.executor) {
  std::vector<size_t> offsets{0};
  for (size_t chunk = 0; chunk < progress_.size(); ++chunk) {
    offsets.push_back(offsets.back() + reduction_->max_bytes(chunk, FrameType::result));
  }
  const Buffer room = context_.pool.take(offsets.back());
  for (size_t chunk = 0; chunk < progress_.size(); ++chunk) {
    progress_[chunk].result = room.slice(offsets[chunk], offsets[chunk + 1] - offsets[chunk]);
  }
}

AllReduce::~AllReduce() { context_.transport.drop_queued(attempt_.purpose); }

size_t AllReduce::owner(size_t chunk) const {
  return owner_of(reduction_->id(chunk), attempt_.shares);
}

LinkKey AllReduce::holder_in(size_t chunk, size_t participant) const {
  const Participant& island = attempt_.participants[participant];
  return {island.island, reduction_->holder(chunk, island), attempt_.purpose};
}

LinkKey AllReduce::sibling(uint32_t rank) const {
  return {context_.island, rank, attempt_.purpose};
}

LinkKey AllReduce::destination(size_t chunk) const {
  return holder_in(chunk, direct() ? 1 - attempt_.self : owner(chunk));
}

Position AllReduce::position_for(const LinkKey& link) const {
  return link.island == context_.island ? attempt_.within : attempt_.across;
}

Frame AllReduce::frame(const LinkKey& to, FrameType type, size_t chunk, Buffer payload) const {
  const auto [attempt, sequence, turn] = position_for(to);
  const ReduceFields fields{reduction_->id(chunk), turn,           attempt, sequence,
                            attempt_.key,          attempt_.weight};
  return {FrameHeader::of(type, fields), std::move(payload)};
}

double AllReduce::fraction() const {
  return 1 - (static_cast<double>(missing_) / std::max(1.0, static_cast<double>(progress_.size())));
}

std::vector<Buffer> AllReduce::results() const {
  std::vector<Buffer> results;
  results.reserve(progress_.size());
  for (const Progress& progress : progress_) results.push_back(progress.result);
  return results;
}

std::vector<std::vector<Contribution>> AllReduce::deferred_sums() const {
  std::vector<std::vector<Contribution>> sums(defers_sums() ? progress_.size() : 0);
  for (size_t chunk = 0; chunk < sums.size(); ++chunk) {
    sums[chunk].resize(2);
    sums[chunk][attempt_.self] = {reduction_->input(chunk), attempt_.weight};
    sums[chunk][1 - attempt_.self] = progress_[chunk].contributions[1 - attempt_.self].value();
  }
  return sums;
}

void AllReduce::start() {
  for (size_t chunk = 0; chunk < progress_.size(); ++chunk) prepare(chunk);
  divide_windows();
  for (auto& [link, outbound] : outbound_) widen_window(outbound);
  if (progress_.empty()) on_complete_({});
}

void AllReduce::prepare(size_t chunk) {
  const LinkKey holder = holder_in(chunk, attempt_.self);
  if (holder.rank != context_.rank) {
    used_.insert(holder);
    if (!reduction_->gathers()) return;
    context_.transport.send(holder, [this, holder, chunk] {
      return frame(holder, FrameType::input, chunk, reduction_->input(chunk));
    });
    return;
  }
  Progress& progress = progress_[chunk];
  const auto replicas = reduction_->replicas(chunk);
  for (const uint32_t rank : replicas) used_.insert(sibling(rank));
  if (reduction_->gathers()) {
    progress.inputs.resize(replicas.size());
    progress.inputs_missing = replicas.size() - 1;
  }
  if (sums(chunk)) {
    const size_t islands = attempt_.participants.size();
    progress.contributions.resize(islands);
    progress.contributions_missing = islands - 1;
    for (size_t each = 0; each < islands; ++each) used_.insert(holder_in(chunk, each));
  } else {
    used_.insert(destination(chunk));
  }
  if (sends(chunk)) outbound_[destination(chunk)].held_back.push_back(chunk);
  if (progress.inputs_missing == 0) on_inputs(chunk);
}

void AllReduce::on_inputs(size_t chunk) {
  Progress& progress = progress_[chunk];
  progress.to_send = sends(chunk);
  if (progress.in_window) queue_contribution(chunk);
  if (sums(chunk) && progress.contributions_missing == 0) queue_sum(chunk);
}

// An owner's room is divided among the other islands, their ranks, and each rank's links to it.
void AllReduce::divide_windows() {
  std::map<Id, size_t> links;  // From this whole island, if its ranks have as many as this one.
  for (const auto& [link, outbound] : outbound_) {
    links[link.island] += attempt_.participants[attempt_.self].ranks;
  }
  for (auto& [link, outbound] : outbound_) {
    const auto owner = std::ranges::find(attempt_.participants, link.island, &Participant::island);
    const size_t room = kMaxUnsummedBytes / (attempt_.participants.size() - 1);
    outbound.window_bytes = std::clamp<size_t>(room * owner->ranks / links[link.island], 1, room);
  }
}

// Every island takes its chunks in order, so the first unfinished one is in all of their windows.
void AllReduce::widen_window(Outbound& outbound) {
  while (!outbound.held_back.empty() && outbound.unanswered_bytes < outbound.window_bytes) {
    const size_t chunk = outbound.held_back.front();
    outbound.held_back.pop_front();
    Progress& progress = progress_[chunk];
    progress.in_window = true;
    if (!progress.done) {
      outbound.unanswered_bytes += reduction_->max_bytes(chunk, FrameType::contribution);
    }
    if (progress.to_send) queue_contribution(chunk);
  }
}

// A contribution takes its place in the link's queue before it is encoded. So contributions go
// ahead of results, and by the time they are through, the results are ready to follow.
void AllReduce::queue_contribution(size_t chunk) {
  const LinkKey to = destination(chunk);
  context_.transport.send(to, [this, chunk] { return take_contribution(chunk); });
  outbound_[to].waiting.push_back(chunk);
  encode_ahead(outbound_[to]);
}

void AllReduce::encode_ahead(Outbound& outbound) {
  const size_t window = std::max(kLeastAheadOfALink, kEncodedAhead / outbound_.size());
  for (; outbound.ahead < window && !outbound.waiting.empty(); outbound.waiting.pop_front()) {
    ++outbound.ahead;
    encode(outbound.waiting.front());
  }
}

void AllReduce::encode(size_t chunk) {
  Progress& progress = progress_[chunk];
  if (progress.encoding != Encoding::not_begun) return;
  progress.encoding = Encoding::running;
  std::vector<Buffer> inputs;
  inputs.reserve(progress.inputs.size());
  for (auto& input : progress.inputs) {
    inputs.push_back(input ? std::exchange(*input, {}) : reduction_->input(chunk));
  }
  tasks_.run(
      reduction_->plain_bytes(chunk),
      [this, chunk, inputs = std::move(inputs)] { return reduction_->encode(chunk, inputs); },
      [this, chunk, &progress](std::pair<Buffer, Summary> encoded) {
        std::tie(progress.own, progress.summary) = std::move(encoded);
        progress.encoding = Encoding::done;
        if (progress.to_send) context_.transport.wake(destination(chunk));
        if (progress.to_sum) sum(chunk);
      });
}

std::optional<Frame> AllReduce::take_contribution(size_t chunk) {
  Progress& progress = progress_[chunk];
  if (progress.encoding != Encoding::done) return std::nullopt;
  const LinkKey to = destination(chunk);
  progress.to_send = false;
  const bool summed = !sums(chunk) || progress.contributions[attempt_.self].has_value();
  Buffer own = summed ? std::exchange(progress.own, {}) : progress.own;
  --outbound_[to].ahead;
  encode_ahead(outbound_[to]);
  return frame(to, FrameType::contribution, chunk, std::move(own));
}

void AllReduce::queue_sum(size_t chunk) {
  if (defers_sums()) return deliver(chunk, 0);
  summable_.push_back(chunk);
  sum_ahead();
}

void AllReduce::sum_ahead() {
  for (; summing_ < kSumsAtOnce && !summable_.empty(); summable_.pop_front()) {
    ++summing_;
    const size_t chunk = summable_.front();
    progress_[chunk].to_sum = true;
    progress_[chunk].encoding == Encoding::done ? sum(chunk) : encode(chunk);
  }
}

void AllReduce::sum(size_t chunk) {
  Progress& progress = progress_[chunk];
  progress.contributions[attempt_.self] = {
      progress.to_send ? progress.own : std::exchange(progress.own, {}), attempt_.weight};
  std::vector<Contribution> contributions;
  contributions.reserve(progress.contributions.size());
  for (auto& each : progress.contributions) contributions.push_back(std::exchange(*each, {}));
  tasks_.run(
      reduction_->plain_bytes(chunk),
      [this, chunk, contributions = std::move(contributions), out = progress.result.data()] {
        return reduction_->combine(chunk, contributions, out);
      },
      [this, chunk](size_t length) {
        for (size_t each = 0; !direct() && each < attempt_.participants.size(); ++each) {
          if (each != attempt_.self) send_result(holder_in(chunk, each), chunk);
        }
        --summing_;
        sum_ahead();
        deliver(chunk, length);
      });
}

void AllReduce::send_result(const LinkKey& to, size_t chunk) {
  context_.transport.send(to, [this, to, chunk] {
    return frame(to, FrameType::result, chunk, progress_[chunk].result);
  });
}

void AllReduce::deliver(size_t chunk, size_t length) {
  Progress& progress = progress_[chunk];
  progress.result = progress.result.slice(0, length);
  progress.done = true;
  if (holder_in(chunk, attempt_.self).rank == context_.rank) {
    for (const uint32_t rank : reduction_->replicas(chunk)) {
      if (rank != context_.rank) send_result(sibling(rank), chunk);
    }
  } else if (reduction_->inspects()) {
    return tasks_.run(
        reduction_->plain_bytes(chunk), [this, chunk] { return reduction_->inspect(chunk); },
        [this, &progress](Summary summary) {
          progress.summary = summary;
          count_chunk();
        });
  }
  if (progress.in_window) {
    Outbound& outbound = outbound_[destination(chunk)];
    outbound.unanswered_bytes -= reduction_->max_bytes(chunk, FrameType::contribution);
    widen_window(outbound);
  }
  count_chunk();
}

void AllReduce::count_chunk() {
  if (--missing_ > 0) return;
  Summary total;
  for (const Progress& each : progress_) total += each.summary;
  on_complete_(total);
}

bool AllReduce::expects(const LinkKey& from, const FrameHeader& header) const {
  const auto fields = header.as<ReduceFields>();
  return fields.key == attempt_.key && fields.position() == position_for(from);
}

AllReduce::Source AllReduce::locate(const LinkKey& from, const FrameHeader& header) const {
  const uint32_t id = header.as<ReduceFields>().chunk;
  const auto found = std::ranges::partition_point(progress_, [&](const Progress& each) {
    return reduction_->id(static_cast<size_t>(&each - progress_.data())) < id;
  });
  const auto chunk = static_cast<size_t>(found - progress_.begin());
  if (found == progress_.end() || reduction_->id(chunk) != id || found->done) {
    throw PeerError("a frame for a chunk that is not due");
  }
  if (header.type == FrameType::input) {
    const auto replicas = reduction_->replicas(chunk);
    for (size_t i = 0; i < found->inputs.size(); ++i) {
      if (sibling(replicas[i]) == from && from.rank != context_.rank && !found->inputs[i]) {
        return {chunk, i};
      }
    }
  } else if (header.type == FrameType::contribution) {
    for (size_t i = 0; i < found->contributions.size(); ++i) {
      if (i != attempt_.self && holder_in(chunk, i) == from && !found->contributions[i]) {
        return {chunk, i};
      }
    }
  } else if (header.type == FrameType::result) {
    const LinkKey holder = holder_in(chunk, attempt_.self);
    if (holder.rank != context_.rank ? from == holder
                                     : !sums(chunk) && from == destination(chunk)) {
      return {chunk, 0};
    }
  }
  throw PeerError("a frame from a rank that has no part in its chunk");
}

Buffer AllReduce::buffer_for(const LinkKey& from, const FrameHeader& header) {
  const size_t chunk = locate(from, header).chunk;
  const bool fits = header.type == FrameType::input
                        ? header.length == 0 || header.length == reduction_->plain_bytes(chunk)
                        : header.length <= reduction_->max_bytes(chunk, header.type);
  if (!fits) throw PeerError("a frame of the wrong length");
  Progress& progress = progress_[chunk];
  if (header.type == FrameType::result) return progress.result.slice(0, header.length);
  // A frame that is sent again may be read twice at once. The slower copy can go on arriving after
  // its sender has committed and overwritten its input, so the two must not share a buffer.
  if (defers_sums() && !std::exchange(progress.room_lent, true)) {
    return progress.result.slice(0, header.length);
  }
  return header.length == 0 ? Buffer() : context_.pool.take(header.length);
}

void AllReduce::on_frame(const LinkKey& from, Frame frame) {
  const FrameType type = frame.header.type;
  const auto [chunk, index] = locate(from, frame.header);
  const bool encoded =
      type == FrameType::result || (type == FrameType::contribution && !frame.payload.empty());
  if (encoded && !reduction_->well_formed(chunk, type, frame.payload.bytes())) {
    throw PeerError("a frame that its codec cannot read");
  }
  Progress& progress = progress_[chunk];
  if (type == FrameType::result) {
    deliver(chunk, frame.payload.size());
  } else if (type == FrameType::input) {
    progress.inputs[index] = std::move(frame.payload);
    if (--progress.inputs_missing == 0) on_inputs(chunk);
  } else {
    progress.contributions[index] = {std::move(frame.payload),
                                     frame.header.as<ReduceFields>().weight};
    if (--progress.contributions_missing == 0 && progress.inputs_missing == 0) queue_sum(chunk);
  }
}

}  // namespace zeroband
