#include "state/donor.h"

namespace zeroband {
namespace {

// Far more than a download's window.
constexpr size_t kMaxQueuedReplies = 4096;

}  // namespace

void reply_to_request(Transport& transport, const LinkKey& from, const FrameHeader& request,
                      Answerer answer) {
  if (transport.queued(from) > kMaxQueuedReplies) throw PeerError("too many requests");
  transport.send(from, [from, asked = request.as<TransferFields>(), answer = std::move(answer)] {
    Donation donation = answer(from, asked).value_or(Donation{.type = FrameType::later});
    TransferFields fields = asked;
    fields.version = donation.version;
    return Frame{FrameHeader::of(donation.type, fields), std::move(donation.bytes)};
  });
}

}  // namespace zeroband
