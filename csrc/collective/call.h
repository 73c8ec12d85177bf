// A call on the global group: a flat array on every rank of every island.
#pragma once

#include <string>

#include "collective/exchange.h"
#include "kernels/codec.h"
#include "kernels/reduce.h"

namespace zeroband {

enum class CallKind : uint8_t { all_reduce, broadcast, barrier };

struct Call {
  CallKind kind = CallKind::barrier;
  Buffer data;  // Left as it is until the call commits.
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
  bool average = false;
  Codec codec = Codec::fp32;  // fp32 is exact for every dtype.
  int64_t root = 0;
  bool is_root = false;
  std::string purpose;  // In words, for a call of zeroband's own; empty for a script's.

  [[nodiscard]] size_t count() const { return data.size() / element_bytes(dtype); }
  // Whether this rank has anything to add.
  [[nodiscard]] bool contributes() const { return kind != CallKind::broadcast || is_root; }
  // In words; equal on all ranks that make the same call.
  [[nodiscard]] std::string signature() const;
};

class CallSummand final : public Summand {
 public:
  CallSummand(Call call, uint32_t ranks, BufferPool& pool);

  [[nodiscard]] size_t chunks() const override;
  [[nodiscard]] uint32_t id(size_t chunk) const override { return static_cast<uint32_t>(chunk); }
  [[nodiscard]] uint32_t holder(size_t chunk, const Party& party) const override {
    return id(chunk) % party.ranks;
  }
  [[nodiscard]] std::span<const uint32_t> replicas(size_t /*chunk*/) const override {
    return ranks_;
  }
  [[nodiscard]] size_t wire_bytes(size_t chunk) const override;
  [[nodiscard]] bool gathers() const override { return true; }
  [[nodiscard]] size_t input_bytes(size_t chunk) const override { return slice(chunk).size(); }
  Buffer input(size_t chunk) override { return call_.contributes() ? slice(chunk) : Buffer(); }
  Buffer contribution(size_t chunk, std::span<const Buffer> inputs) override;
  void combine(size_t chunk, std::span<const Part> parts, std::byte* out) override;

  // Writes the committed results over the call's data.
  void apply(const Results& results);

 private:
  [[nodiscard]] bool exact() const { return call_.codec == Codec::fp32; }
  [[nodiscard]] Buffer slice(size_t chunk) const;
  [[nodiscard]] size_t count(size_t chunk) const {
    return slice(chunk).size() / element_bytes(call_.dtype);
  }

  Call call_;
  std::vector<uint32_t> ranks_;
  BufferPool& pool_;
};

}  // namespace zeroband
