// Protocol versions. Each release speaks a range of them, and a run uses the newest that all of its
// islands speak. docs/protocol.md says which changes need a new one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/record.h"

namespace zeroband {

struct VersionRange {
  uint16_t oldest = 0;
  uint16_t newest = 0;

  [[nodiscard]] bool empty() const { return oldest > newest; }
  bool operator==(const VersionRange&) const = default;
};
ZEROBAND_RECORD(VersionRange, oldest, newest)

constexpr VersionRange kProtocolVersions{7, 7};

constexpr VersionRange overlap_of(VersionRange a, VersionRange b) {
  return {std::max(a.oldest, b.oldest), std::min(a.newest, b.newest)};
}

// For ranges that do not overlap: what each side speaks, and what the user should do.
// `we` names our side, as in "this zeroband".
std::string incompatibility(VersionRange theirs, VersionRange ours, const std::string& we);

}  // namespace zeroband
