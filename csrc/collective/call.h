// A call on the global group: a flat array on every rank of every island.
#pragma once

#include <string>

#include "base/buffer.h"
#include "codec/codec.h"
#include "kernels/reduce.h"

namespace zeroband {

enum class CallKind : uint8_t { all_reduce, broadcast, barrier };

struct Call {
  CallKind kind = CallKind::barrier;
  Buffer data;  // Left as it is until the call commits.
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
  bool average = false;
  CodecId codec = CodecId::fp32;  // fp32 is exact for every dtype.
  int64_t root = 0;
  bool is_root = false;
  std::string purpose;   // In words, for a call of zeroband's own; empty for a script's.
  bool excuses = false;  // See Operation.

  [[nodiscard]] size_t count() const { return data.size() / element_bytes(dtype); }
  // Whether this rank has anything to add.
  [[nodiscard]] bool contributes() const { return kind != CallKind::broadcast || is_root; }
  // In words; equal on all ranks that make the same call.
  [[nodiscard]] std::string signature() const;
};

}  // namespace zeroband
