// Replies to requests for chunks of state. It keeps no record of who has asked for what.
#pragma once

#include "state/run_state.h"
#include "transport/transport.h"

namespace zeroband {

// Nothing means "ask again later".
using Answerer = std::function<std::optional<Donation>(const LinkKey&, const TransferFields&)>;

// Queues the reply. `answer` runs when the link can take it, so it gives the state as it is then.
void reply_to_request(Transport& transport, const LinkKey& from, const FrameHeader& request,
                      Answerer answer);

}  // namespace zeroband
