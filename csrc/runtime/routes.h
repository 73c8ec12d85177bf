// Which links a rank needs under a view, and which relays may carry them.
#pragma once

#include "diloco/mode.h"
#include "runtime/session_config.h"
#include "transport/transport.h"

namespace zeroband {

// `mode` and `tiling` are null until the island trains a model in this view.
std::map<LinkKey, std::string> links_needed(const View& view, const SessionConfig& self,
                                            bool makes_calls, const Mode* mode,
                                            const Tiling* tiling);

// Addresses, the best first: those that the user gave, the coordinator's, then other islands'.
std::vector<std::string> relays_in(const View& view, const SessionConfig& self);

}  // namespace zeroband
