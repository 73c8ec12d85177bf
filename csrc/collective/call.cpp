#include "collective/call.h"

#include <array>

namespace zeroband {

std::string Call::signature() const {
  static constexpr std::array kDTypes{"float32", "bfloat16", "float16", "float64", "int8",
                                      "uint8",   "int16",    "int32",   "int64",   "bool"};
  static constexpr std::array kOps{"SUM", "MIN", "MAX"};
  if (kind == CallKind::barrier) return "barrier()";
  const std::string values =
      std::to_string(count()) + " x " + kDTypes.at(static_cast<size_t>(dtype));
  if (!purpose.empty()) return "for " + purpose + " (" + values + ")";
  if (kind == CallKind::broadcast) {
    return "broadcast(" + values + " from rank " + std::to_string(root) + ")";
  }
  const std::string encoding =
      codec == CodecId::fp32 ? "" : ", codec " + std::string(codec_of(codec).name());
  return "all_reduce(" + values + ", " + (average ? "AVG" : kOps.at(static_cast<size_t>(op))) +
         encoding + ")";
}

}  // namespace zeroband
