#include "collective/call_reduction.h"

#include <algorithm>
#include <numeric>

#include "base/shared_loop.h"
#include "kernels/outer_step.h"

namespace zeroband {
namespace {

constexpr size_t kChunkBytes = size_t{256} * 1024;
// What one thread writes at a time. It is enough for a copy to bypass the cache.
constexpr size_t kBatchChunks = (size_t{32} << 20) / kChunkBytes;

// Calls body(first, end) for batches that cover the chunks.
template <class Body>
void for_each_batch(Executor& executor, size_t chunks, Body body) {
  run_shared_loop(executor, (chunks + kBatchChunks - 1) / kBatchChunks, [&](size_t batch) {
    body(batch * kBatchChunks, std::min(chunks, (batch + 1) * kBatchChunks));
  });
}

// Parts that lie end to end go in one copy, as a large one bypasses the cache and is much faster.
void copy_joined(std::span<const Buffer> parts, std::byte* out) {
  for (auto part = parts.begin(); part != parts.end();) {
    const std::byte* first = part->data();
    size_t size = 0;
    for (; part != parts.end() && part->data() == first + size; ++part) size += part->size();
    out = std::copy_n(first, size, out);
  }
}

}  // namespace

CallReduction::CallReduction(Call call, const Codec* codec, uint32_t ranks, BufferPool& pool)
    : call_(std::move(call)), codec_(codec), ranks_(ranks), pool_(pool) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

size_t CallReduction::chunks() const { return (call_.data.size() + kChunkBytes - 1) / kChunkBytes; }

size_t CallReduction::plain_bytes(size_t chunk) const {
  return std::min(kChunkBytes, call_.data.size() - (chunk * kChunkBytes));
}

Buffer CallReduction::slice(size_t chunk) const {
  return call_.data.slice(chunk * kChunkBytes, plain_bytes(chunk));
}

size_t CallReduction::max_bytes(size_t chunk, FrameType /*type*/) const {
  return codec_ == nullptr ? plain_bytes(chunk) : codec_->max_bytes(count(chunk));
}

bool CallReduction::well_formed(size_t chunk, FrameType /*type*/,
                                std::span<const std::byte> bytes) const {
  return bytes.size() ==
         (codec_ == nullptr ? plain_bytes(chunk) : codec_->measure(bytes, count(chunk)));
}

std::pair<Buffer, Summary> CallReduction::encode(size_t chunk,
                                                 std::span<const Buffer> inputs) const {
  std::vector<const std::byte*> present;
  Buffer sum;
  for (const Buffer& input : inputs) {
    if (input.empty()) continue;
    present.push_back(input.data());
    sum = input;
  }
  if (present.size() > 1) {
    sum = pool_.take(plain_bytes(chunk));
    reduce(call_.op, call_.dtype, present, count(chunk), 1, sum.data());
  }
  if (codec_ == nullptr || sum.empty()) return {sum, {}};
  std::span<float> values = sum.floats();
  if (call_.dtype != DType::float32) {
    values = scratch_floats(count(chunk));
    widen(sum.data(), call_.dtype, values);
  }
  const Buffer encoded = pool_.take(codec_->max_bytes(values.size()));
  return {encoded.slice(0, codec_->encode(values, encoded.data())), {}};
}

size_t CallReduction::combine(size_t chunk, std::span<const Contribution> contributions,
                              std::byte* out) const {
  std::vector<const std::byte*> present;
  uint64_t ranks = 0;
  for (const Contribution& each : contributions) {
    if (each.bytes.empty()) continue;
    present.push_back(each.bytes.data());
    ranks += static_cast<uint32_t>(each.weight);
  }
  const uint64_t divisor = call_.average ? std::max<uint64_t>(ranks, 1) : 1;
  if (codec_ != nullptr) {
    const std::span<float> sum = scratch_floats(count(chunk));
    std::ranges::fill(sum, 0.0F);
    for (const std::byte* each : present) {
      codec_->decode_add(each, 1.0F / static_cast<float>(divisor), sum);
    }
    return codec_->encode(sum, out);
  }
  if (present.empty()) {
    std::fill_n(out, plain_bytes(chunk), std::byte{0});
  } else if (call_.kind == CallKind::broadcast) {
    std::copy_n(present.front(), plain_bytes(chunk), out);
  } else {
    reduce(call_.op, call_.dtype, present, count(chunk), divisor, out);
  }
  return plain_bytes(chunk);
}

void CallReduction::apply(std::span<const Buffer> results, Executor& executor) const {
  for_each_batch(executor, chunks(), [&](size_t first, size_t end) {
    if (codec_ == nullptr) {
      return copy_joined(results.subspan(first, end - first), slice(first).data());
    }
    for (size_t chunk = first; chunk < end; ++chunk) {
      const std::span<float> values = scratch_floats(count(chunk));
      codec_->decode(results[chunk].data(), values);
      narrow(values, call_.dtype, slice(chunk).data());
    }
  });
}

void CallReduction::apply_sums(std::span<const std::vector<Contribution>> sums,
                               Executor& executor) const {
  for_each_batch(executor, chunks(), [&](size_t first, size_t end) {
    for (size_t chunk = first; chunk < end; ++chunk) {
      combine(chunk, sums[chunk], slice(chunk).data());
    }
  });
}

}  // namespace zeroband
