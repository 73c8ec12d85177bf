// Takes the connections of `zeroband export` to one rank: directly, or through the relays while the
// view says that its island exports. What they carry is the business of zeroband_ext/_export.
#pragma once

#include "runtime/session_config.h"
#include "runtime/status_cell.h"
#include "transport/blocking_stream.h"
#include "transport/relay_listener.h"

namespace zeroband {

// It names another id than the island's, so that a relay keeps it apart from the rank's links.
Greeting export_greeting(Id island, uint32_t rank);

class ExportListener {
 public:
  ExportListener(Loop& loop, const Network& network, SessionConfig config,
                 const StatusCell& status);

  void accept(const Opened& opened);
  // From any thread.
  std::optional<BlockingStream> take();

 private:
  void tick();

  SessionConfig config_;
  const StatusCell& status_;
  Greeting expected_;
  std::mutex mutex_;
  std::deque<BlockingStream> accepted_;
  RelayListener relays_;
  Timer timer_;
};

}  // namespace zeroband
