#include "collective/exchange.h"

#include <algorithm>

#include "plan/slices.h"

namespace zeroband {

Exchange::Exchange(Loop& loop, Links& links, BufferPool& pool, Summand& summand, Terms terms,
                   std::function<void()> on_complete)
    : loop_(loop),
      links_(links),
      pool_(pool),
      summand_(summand),
      terms_(std::move(terms)),
      on_complete_(std::move(on_complete)),
      progress_(summand.chunks()),
      missing_(summand.chunks()) {
  results_.offsets.push_back(0);
  for (size_t chunk = 0; chunk < summand.chunks(); ++chunk) {
    results_.offsets.push_back(results_.offsets.back() + summand.wire_bytes(chunk));
  }
  results_.bytes = pool.take(results_.offsets.back());
}

Exchange::~Exchange() { links_.drop_queued(Purpose::exchange); }

size_t Exchange::owner(size_t chunk) const { return owner_of(summand_.id(chunk), terms_.shares); }

LinkKey Exchange::holder_in(size_t chunk, size_t party) const {
  return {terms_.parties[party].island, summand_.holder(chunk, terms_.parties[party])};
}

LinkKey Exchange::sibling(uint32_t rank) const {
  return {terms_.parties[terms_.self].island, rank};
}

const Tag& Exchange::tag_for(const LinkKey& link) const {
  return link.island == terms_.parties[terms_.self].island ? terms_.within : terms_.across;
}

void Exchange::start() {
  for (size_t chunk = 0; chunk < progress_.size(); ++chunk) prepare(chunk);
  if (progress_.empty()) on_complete_();
}

void Exchange::prepare(size_t chunk) {
  const LinkKey holder = holder_in(chunk, terms_.self);
  if (holder.rank != terms_.rank) {
    used_.insert(holder);
    if (summand_.gathers()) {
      send(holder, FrameType::input, chunk, [this, chunk] { return summand_.input(chunk); });
    }
    return;
  }
  Progress& progress = progress_[chunk];
  const auto replicas = summand_.replicas(chunk);
  for (const uint32_t rank : replicas) used_.insert(sibling(rank));
  if (summand_.gathers()) {
    progress.inputs.resize(replicas.size());
    progress.inputs_missing = replicas.size() - 1;
  }
  if (sums(chunk)) {
    progress.parts.resize(terms_.parties.size());
    progress.parts_missing = terms_.parties.size() - 1;
    for (size_t party = 0; party < terms_.parties.size(); ++party) {
      used_.insert(holder_in(chunk, party));
    }
  } else {
    used_.insert(holder_in(chunk, owner(chunk)));
  }
  if (progress.inputs_missing == 0) offer(chunk);
}

// The island's contribution can now be made. Each link's queue has contributions ahead of
// results, so that by the time they are through, the results are ready to follow.
void Exchange::offer(size_t chunk) {
  Progress& progress = progress_[chunk];
  const bool pair = terms_.parties.size() == 2;
  if (pair) progress.own_uses = 2;
  if (pair || !sums(chunk)) {
    send(holder_in(chunk, pair ? 1 - terms_.self : owner(chunk)), FrameType::contribution, chunk,
         [this, chunk] { return take_own(chunk); });
  }
  if (sums(chunk) && progress.parts_missing == 0) sum_soon(chunk);
}

Buffer Exchange::take_own(size_t chunk) {
  Progress& progress = progress_[chunk];
  if (!progress.own) {
    std::vector<Buffer> inputs;
    inputs.reserve(progress.inputs.size());
    for (auto& input : progress.inputs) {
      inputs.push_back(input ? std::exchange(*input, {}) : summand_.input(chunk));
    }
    progress.own = summand_.contribution(chunk, inputs);
  }
  return --progress.own_uses == 0 ? std::exchange(*progress.own, {}) : *progress.own;
}

void Exchange::sum_soon(size_t chunk) {
  ready_.push_back(chunk);
  if (ready_.size() == 1) sum_ready();
}

// One chunk a turn: an island on its own has them all ready at once.
void Exchange::sum_ready() {
  loop_.post([weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    const size_t chunk = self->ready_.front();
    self->ready_.pop_front();
    if (!self->ready_.empty()) self->sum_ready();
    self->sum(chunk);
  });
}

void Exchange::sum(size_t chunk) {
  std::vector<Part> parts;
  for (auto& part : progress_[chunk].parts) {
    parts.push_back(part ? std::exchange(*part, {}) : Part{terms_.weight, take_own(chunk)});
  }
  summand_.combine(chunk, parts, results_.of(chunk).data());
  for (size_t party = 0; !direct() && party < terms_.parties.size(); ++party) {
    if (party == terms_.self) continue;
    send(holder_in(chunk, party), FrameType::result, chunk,
         [this, chunk] { return results_.of(chunk); });
  }
  deliver(chunk);
}

void Exchange::deliver(size_t chunk) {
  progress_[chunk].done = true;
  if (holder_in(chunk, terms_.self).rank == terms_.rank) {
    for (const uint32_t rank : summand_.replicas(chunk)) {
      if (rank == terms_.rank) continue;
      send(sibling(rank), FrameType::result, chunk, [this, chunk] { return results_.of(chunk); });
    }
  }
  if (--missing_ == 0) on_complete_();
}

void Exchange::send(const LinkKey& to, FrameType type, size_t chunk,
                    std::function<Buffer()> payload) {
  const Tag& tag = tag_for(to);
  const FrameHeader header{type,         0,       summand_.id(chunk), 0, tag.attempt,
                           tag.sequence, tag.key, terms_.weight};
  links_.send(to, [header, payload = std::move(payload)] { return Frame{header, payload()}; });
}

bool Exchange::expects(const LinkKey& from, const FrameHeader& header) const {
  return tag_for(from) == Tag{header.attempt, header.sequence, header.key};
}

Exchange::Slot Exchange::locate(const LinkKey& from, const FrameHeader& header) const {
  const auto found = std::ranges::partition_point(progress_, [&](const Progress& each) {
    return summand_.id(static_cast<size_t>(&each - progress_.data())) < header.chunk;
  });
  const auto chunk = static_cast<size_t>(found - progress_.begin());
  if (found == progress_.end() || summand_.id(chunk) != header.chunk || found->done) {
    throw PeerError("a frame for a chunk that is not due");
  }
  if (header.type == FrameType::input) {
    const auto replicas = summand_.replicas(chunk);
    for (size_t i = 0; i < found->inputs.size(); ++i) {
      if (sibling(replicas[i]) == from && from.rank != terms_.rank && !found->inputs[i]) {
        return {chunk, i};
      }
    }
  } else if (header.type == FrameType::contribution) {
    for (size_t i = 0; i < found->parts.size(); ++i) {
      if (i != terms_.self && holder_in(chunk, i) == from && !found->parts[i]) return {chunk, i};
    }
  } else if (header.type == FrameType::result) {
    const LinkKey holder = holder_in(chunk, terms_.self);
    if (holder.rank != terms_.rank ? from == holder
                                   : !sums(chunk) && from == holder_in(chunk, owner(chunk))) {
      return {chunk, 0};
    }
  }
  throw PeerError("a frame from a rank that has no part in its chunk");
}

Buffer Exchange::buffer_for(const LinkKey& from, const FrameHeader& header) {
  const size_t chunk = locate(from, header).chunk;
  if (header.type == FrameType::result) return results_.of(chunk);
  if (header.length == 0) return {};
  return pool_.take(header.type == FrameType::input ? summand_.input_bytes(chunk)
                                                    : summand_.wire_bytes(chunk));
}

void Exchange::on_frame(const LinkKey& from, Frame frame) {
  const auto [chunk, index] = locate(from, frame.header);
  Progress& progress = progress_[chunk];
  if (frame.header.type == FrameType::result) {
    deliver(chunk);
  } else if (frame.header.type == FrameType::input) {
    progress.inputs[index] = std::move(frame.payload);
    if (--progress.inputs_missing == 0) offer(chunk);
  } else {
    progress.parts[index] = {frame.header.weight, std::move(frame.payload)};
    if (--progress.parts_missing == 0 && progress.inputs_missing == 0) sum(chunk);
  }
}

}  // namespace zeroband
