#include "collective/call.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "kernels/outer_step.h"

namespace zeroband {
namespace {

constexpr size_t kChunkBytes = size_t{256} * 1024;

}  // namespace

std::string Call::signature() const {
  static constexpr std::array kDTypes{"float32", "bfloat16", "float16", "float64", "int8",
                                      "uint8",   "int16",    "int32",   "int64",   "bool"};
  static constexpr std::array kOps{"SUM", "MIN", "MAX"};
  static constexpr std::array kCodecs{"", ", codec bf16", ", codec int8", ", codec int4"};
  if (kind == CallKind::barrier) return "barrier()";
  const std::string values =
      std::to_string(count()) + " x " + kDTypes.at(static_cast<size_t>(dtype));
  if (!purpose.empty()) return "for " + purpose + " (" + values + ")";
  if (kind == CallKind::broadcast) {
    return "broadcast(" + values + " from rank " + std::to_string(root) + ")";
  }
  return "all_reduce(" + values + ", " + (average ? "AVG" : kOps.at(static_cast<size_t>(op))) +
         kCodecs.at(static_cast<size_t>(codec)) + ")";
}

CallSummand::CallSummand(Call call, uint32_t ranks, BufferPool& pool)
    : call_(std::move(call)), ranks_(ranks), pool_(pool) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

size_t CallSummand::chunks() const { return (call_.data.size() + kChunkBytes - 1) / kChunkBytes; }

Buffer CallSummand::slice(size_t chunk) const {
  const size_t offset = chunk * kChunkBytes;
  return call_.data.slice(offset, std::min(kChunkBytes, call_.data.size() - offset));
}

size_t CallSummand::wire_bytes(size_t chunk) const {
  return exact() ? input_bytes(chunk) : encoded_bytes(call_.codec, count(chunk));
}

Buffer CallSummand::contribution(size_t chunk, std::span<const Buffer> inputs) {
  std::vector<const std::byte*> present;
  Buffer sum;
  for (const Buffer& input : inputs) {
    if (input.empty()) continue;
    present.push_back(input.data());
    sum = input;
  }
  if (present.size() > 1) {
    sum = pool_.take(input_bytes(chunk));
    reduce(call_.op, call_.dtype, present, count(chunk), 1, sum.data());
  }
  if (exact() || sum.empty()) return sum;
  if (call_.dtype != DType::float32) {
    Buffer wide = pool_.take(count(chunk) * sizeof(float));
    widen(sum.data(), call_.dtype, wide.floats());
    sum = std::move(wide);
  }
  Buffer encoded = pool_.take(wire_bytes(chunk));
  encode(call_.codec, sum.floats(), encoded.data());
  return encoded;
}

void CallSummand::combine(size_t chunk, std::span<const Part> parts, std::byte* out) {
  std::vector<const std::byte*> present;
  uint64_t ranks = 0;
  for (const Part& part : parts) {
    if (part.bytes.empty()) continue;
    present.push_back(part.bytes.data());
    ranks += static_cast<uint32_t>(part.weight);
  }
  const uint64_t divisor = call_.average ? std::max<uint64_t>(ranks, 1) : 1;
  if (present.empty()) {
    std::memset(out, 0, wire_bytes(chunk));
  } else if (call_.kind == CallKind::broadcast) {
    std::memcpy(out, present.front(), wire_bytes(chunk));
  } else if (exact()) {
    reduce(call_.op, call_.dtype, present, count(chunk), divisor, out);
  } else {
    const Buffer sum = pool_.take(count(chunk) * sizeof(float));
    std::ranges::fill(sum.floats(), 0.0F);
    for (const std::byte* part : present) {
      decode_add(call_.codec, part, 1.0F / static_cast<float>(divisor), sum.floats());
    }
    encode(call_.codec, sum.floats(), out);
  }
}

void CallSummand::apply(const Results& results) {
  if (exact()) {
    std::copy_n(results.bytes.data(), results.bytes.size(), call_.data.data());
    return;
  }
  for (size_t chunk = 0; chunk < chunks(); ++chunk) {
    const Buffer wide = pool_.take(count(chunk) * sizeof(float));
    decode(call_.codec, results.of(chunk).data(), wide.floats());
    narrow(wide.floats(), call_.dtype, slice(chunk).data());
  }
}

}  // namespace zeroband
