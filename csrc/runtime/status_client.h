// The client behind `zeroband status`.
#pragma once

#include "protocol/status.h"
#include "transport/connector.h"

namespace zeroband {

// Asks the run at `address` about itself. Throws PeerError if it cannot.
RunStatus request_status(const Network& network, std::string address, const StatusRequest& request,
                         Time timeout);

}  // namespace zeroband
