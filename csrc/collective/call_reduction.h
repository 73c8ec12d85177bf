// The arithmetic of a call on the global group. Every rank has every chunk.
#pragma once

#include <vector>

#include "base/executor.h"
#include "collective/call.h"
#include "collective/reduction.h"

namespace zeroband {

class CallReduction final : public Reduction {
 public:
  // `ranks` is the size of this island. `codec` is null for an exact call.
  CallReduction(Call call, const Codec* codec, uint32_t ranks, BufferPool& pool);

  [[nodiscard]] size_t chunks() const override;
  [[nodiscard]] uint32_t id(size_t chunk) const override { return static_cast<uint32_t>(chunk); }
  [[nodiscard]] uint32_t holder(size_t chunk, const Participant& participant) const override {
    return id(chunk) % participant.ranks;
  }
  [[nodiscard]] std::span<const uint32_t> replicas(size_t /*chunk*/) const override {
    return ranks_;
  }
  [[nodiscard]] size_t plain_bytes(size_t chunk) const override;
  [[nodiscard]] size_t max_bytes(size_t chunk, FrameType type) const override;
  [[nodiscard]] bool well_formed(size_t chunk, FrameType type,
                                 std::span<const std::byte> bytes) const override;
  [[nodiscard]] bool gathers() const override { return true; }
  [[nodiscard]] Buffer input(size_t chunk) const override {
    return call_.contributes() ? slice(chunk) : Buffer();
  }
  [[nodiscard]] std::pair<Buffer, Summary> encode(size_t chunk,
                                                  std::span<const Buffer> inputs) const override;
  size_t combine(size_t chunk, std::span<const Contribution> contributions,
                 std::byte* out) const override;
  [[nodiscard]] bool sums_in_place() const override {
    return call_.kind == CallKind::all_reduce && codec_ == nullptr && ranks_.size() == 1;
  }

  // Each writes what has committed over the call's data, with the help of any free workers.
  void apply(std::span<const Buffer> results, Executor& executor) const;
  void apply_sums(std::span<const std::vector<Contribution>> sums, Executor& executor) const;

 private:
  [[nodiscard]] Buffer slice(size_t chunk) const;
  [[nodiscard]] size_t count(size_t chunk) const {
    return plain_bytes(chunk) / element_bytes(call_.dtype);
  }

  Call call_;
  const Codec* codec_;
  std::vector<uint32_t> ranks_;
  BufferPool& pool_;
};

}  // namespace zeroband
