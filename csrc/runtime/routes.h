// Which links a rank needs under a view.
#pragma once

#include "diloco/mode.h"
#include "runtime/session_config.h"
#include "transport/transport.h"

namespace zeroband {

// `mode` and `tiling` are null until the island trains a model in this view.
std::map<LinkKey, std::string> links_needed(const View& view, const SessionConfig& self,
                                            bool makes_calls, const Mode* mode,
                                            const Tiling* tiling);

}  // namespace zeroband
