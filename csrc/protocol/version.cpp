#include "protocol/version.h"

namespace zeroband {
namespace {

// No release speaks an earlier version beside a later one.
constexpr uint16_t kFirstTolerantVersion = 5;

std::string describe(VersionRange range) {
  const std::string oldest = std::to_string(range.oldest);
  return range.oldest == range.newest
             ? "version " + oldest
             : "versions " + oldest + " to " + std::to_string(range.newest);
}

}  // namespace

std::string incompatibility(VersionRange theirs, VersionRange ours, const std::string& we) {
  const std::string facts =
      "it speaks protocol " + describe(theirs) + " and " + we + " speaks " + describe(ours) + ". ";
  if (theirs.newest < kFirstTolerantVersion) {
    return facts +
           "That release cannot share a run with later ones: save a checkpoint, upgrade "
           "zeroband-ext at every site, and resume";
  }
  return facts + "Upgrade zeroband-ext wherever it speaks " +
         describe(theirs.newest < ours.oldest ? theirs : ours);
}

}  // namespace zeroband
