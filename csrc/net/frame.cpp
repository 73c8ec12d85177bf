#include "net/frame.h"

#include "net/socket.h"

namespace zeroband {

std::string objection_to(const Preamble& theirs, bool has_token) {
  if (theirs.magic != Preamble().magic) return "another program is using that port";
  if (theirs.version != kProtocolVersion) {
    return "it speaks protocol version " + std::to_string(theirs.version) +
           " and this zeroband speaks version " + std::to_string(kProtocolVersion);
  }
  if ((theirs.has_token != 0) == has_token) return "";
  return has_token ? "it has no token, and here ZEROBAND_TOKEN is set"
                   : "it needs a token: set ZEROBAND_TOKEN or ZEROBAND_TOKEN_FILE";
}

void check(const Greeting& greeting) {
  if (greeting.purpose > Purpose::transfer || greeting.reserved != 0) {
    throw PeerError("a malformed greeting");
  }
}

void check(const FrameHeader& header) {
  const bool bare = header.type == FrameType::ping || header.type == FrameType::request ||
                    header.type == FrameType::later;
  if (header.type > FrameType::later || header.reserved != 0 ||
      header.length > (bare ? 0 : kMaxFrameBytes)) {
    throw PeerError("a malformed frame");
  }
}

}  // namespace zeroband
