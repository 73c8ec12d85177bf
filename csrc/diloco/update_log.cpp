#include "diloco/update_log.h"

#include <cstring>

namespace zeroband {
namespace {

constexpr size_t kMaxLoggedRounds = 1024;

size_t bytes_in(const Update& update) {
  size_t bytes = 0;
  for (const Buffer& result : update.results) bytes += result.size();
  return bytes;
}

}  // namespace

void UpdateLog::append(Update update, size_t max_bytes) {
  update.residuals.reset();
  updates_.push_back(std::move(update));
  size_t bytes = 0;
  for (const Update& logged : updates_) bytes += bytes_in(logged);
  while (updates_.size() > kMaxLoggedRounds || (updates_.size() > 1 && bytes > max_bytes)) {
    bytes -= bytes_in(updates_.front());
    updates_.pop_front();
  }
}

std::optional<Buffer> UpdateLog::since(Id have, const Tiling& tiling, const Chunk& chunk,
                                       size_t max_bytes, BufferPool& pool) const {
  auto update = std::ranges::find(updates_, have, &Update::from);
  if (update == updates_.end()) return std::nullopt;
  std::vector<std::pair<UpdateHeader, Buffer>> steps;
  size_t bytes = 0;
  for (; update != updates_.end(); ++update) {
    if (update->tiling->id() != tiling.id()) return std::nullopt;
    Buffer step = update->of(chunk);
    if (step.empty()) continue;
    bytes += sizeof(UpdateHeader) + step.size();
    const RoundPlan& plan = update->plan;
    const UpdateHeader header{static_cast<uint32_t>(step.size()),
                              static_cast<uint32_t>(plan.codec_down), plan.lr, plan.momentum};
    steps.emplace_back(header, std::move(step));
  }
  if (bytes > max_bytes) return std::nullopt;
  Buffer payload = pool.take(bytes);
  std::byte* next = payload.data();
  for (auto& [header, step] : steps) {
    next = std::ranges::copy(bytes_of(header), next).out;
    next = std::ranges::copy(step.bytes(), next).out;
  }
  return payload;
}

std::vector<LoggedStep> read_steps(const Chunk& chunk, std::span<const std::byte> payload) {
  std::vector<LoggedStep> steps;
  while (!payload.empty()) {
    UpdateHeader header;
    if (payload.size() < sizeof(header)) throw PeerError("an update that is cut short");
    std::memcpy(&header, payload.data(), sizeof(header));
    payload = payload.subspan(sizeof(header));
    if (header.length > payload.size() || header.codec >= codecs().size() ||
        !is_encoding_of(chunk, *codecs()[header.codec], payload.first(header.length))) {
      throw PeerError("an update that its codec cannot read");
    }
    steps.push_back({codecs()[header.codec], {header.lr, header.momentum}, payload.data()});
    payload = payload.subspan(header.length);
  }
  return steps;
}

}  // namespace zeroband
