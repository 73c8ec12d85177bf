#include "protocol/frames.h"

namespace zeroband {

std::string rejection_of(const Preamble& theirs, bool has_token) {
  if (theirs.magic != Preamble().magic) return "another program is using that port";
  if (theirs.incompatible()) {
    return incompatibility(theirs.versions(), kProtocolVersions, "this zeroband");
  }
  if ((theirs.has_token != 0) == has_token) return "";
  return has_token ? "it has no token, and here ZEROBAND_TOKEN is set"
                   : "it needs a token: set ZEROBAND_TOKEN or ZEROBAND_TOKEN_FILE";
}

void check(const Greeting& greeting, const Preamble& preamble) {
  if (greeting.purpose > Purpose::model || greeting.versions != preamble.versions()) {
    throw PeerError("a malformed greeting");
  }
}

void check(const FrameHeader& header) {
  const bool bare = header.type == FrameType::ping || header.type == FrameType::request ||
                    header.type == FrameType::later;
  if (header.length > (bare ? 0 : kMaxFrameBytes)) throw PeerError("a malformed frame");
}

}  // namespace zeroband
