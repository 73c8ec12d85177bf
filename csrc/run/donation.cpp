// Answers to a newcomer's requests. Where none can be given yet, the answer is "later".
#include "run/transfers.h"

namespace zeroband {

Frame Transfers::reply_to(const LinkKey& from, FrameHeader request) {
  const Id have = request.key;
  const Chunk* chunk =
      tiling_ && tiling_->id() == request.attempt ? tiling_->find(request.chunk) : nullptr;
  std::optional<Frame> reply;
  if (chunk != nullptr && from.island == island_) {
    reply = from_download(*chunk, have);
  } else if (chunk != nullptr && !download_ && lineage_.round >= request.weight &&
             lineage_.id != have) {
    reply = holding().rules.outer_step ? from_log(*chunk, have) : from_snapshot(*chunk);
    if (!reply && holding().rules.outer_step) reply = from_state(*state_, *chunk);
  }
  Frame frame = reply.value_or(Frame{{.type = FrameType::later}, {}});
  frame.header.chunk = request.chunk;
  frame.header.attempt = request.attempt;
  frame.header.sequence = request.sequence;
  return frame;
}

// For a replica in this island, from what this rank has fetched so far.
std::optional<Frame> Transfers::from_download(const Chunk& chunk, Id have) {
  if (!download_ || !holding().rules.outer_step) return std::nullopt;
  const Id partial = download_->tiling().id() == tiling_->id() ? download_->stored_at(chunk.id) : 0;
  const Id stored = download_->complete() ? fetch_.target : partial;
  if (stored == 0 || stored == have) return std::nullopt;
  shadow_->set_id(stored);
  return from_state(*shadow_, chunk);
}

std::optional<Frame> Transfers::from_log(const Chunk& chunk, Id have) {
  std::vector<Buffer> steps;
  auto update = std::ranges::find(log_, have, &Update::from);
  if (update == log_.end()) return std::nullopt;
  for (; update != log_.end(); ++update) {
    if (update->tiling->id() != tiling_->id()) return std::nullopt;
    if (Buffer step = update->of(chunk); !step.empty()) steps.push_back(std::move(step));
  }
  const size_t bytes = steps.size() * wire_bytes_of(chunk, holding().rules.codec);
  if (bytes > OuterState::transit_bytes(chunk)) return std::nullopt;
  Frame frame{{.type = FrameType::updates, .key = lineage_.id}, pool_.take(bytes)};
  std::byte* next = frame.payload.data();
  for (const Buffer& step : steps) next = std::copy_n(step.data(), step.size(), next);
  return frame;
}

std::optional<Frame> Transfers::from_state(OuterState& state, const Chunk& chunk) {
  Buffer payload = pool_.take(OuterState::transit_bytes(chunk));
  const auto id = state.try_read(*tiling_, chunk, payload);
  if (!id) return std::nullopt;
  return Frame{{.type = FrameType::state, .key = *id}, std::move(payload)};
}

std::optional<Frame> Transfers::from_snapshot(const Chunk& chunk) {
  if (!snapshot_) {
    ask_for_snapshot_();
    return std::nullopt;
  }
  const auto index = static_cast<size_t>(&chunk - tiling_->chunks().data());
  const size_t parts = tiling_->chunks().size();
  const size_t begin = snapshot_->size() * index / parts;
  const size_t end = snapshot_->size() * (index + 1) / parts;
  return Frame{{.type = FrameType::state, .key = lineage_.id},
               snapshot_->slice(begin, end - begin)};
}

}  // namespace zeroband
