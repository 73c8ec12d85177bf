// Joins ranks that cannot dial each other, and leads islands to a coordinator that they cannot
// dial. It takes only connections that have proved the token, and never reads what they carry.
//
// One rank parks a connection here. Another asks for that rank, and the two are spliced.
#pragma once

#include "base/buffer.h"
#include "transport/handshake.h"
#include "transport/splice.h"

namespace zeroband {

class Relay {
 public:
  // `coordinator` gives the address at which this process follows one; empty if it does not.
  Relay(Loop& loop, const Network& network, std::function<std::string()> coordinator);

  // A connection whose purpose is `relay` or `park`.
  void accept(const Opened& opened);
  // Some island hears its coordinator through here.
  [[nodiscard]] bool carries_control() const;

 private:
  struct Waiting {
    Socket socket;
    Greeting greeting;
    Time since;
    std::shared_ptr<Handshake> to_coordinator;
  };

  void lead_to_coordinator(std::list<Waiting>::iterator waiting);
  void splice(Socket first, Socket second);
  [[nodiscard]] size_t spliced_sockets() const;
  void tick();

  Loop& loop_;
  const Network& network_;
  std::function<std::string()> coordinator_;
  size_t max_sockets_;
  Buffer scratch_;
  std::list<Waiting> waiting_;  // The newest first.
  std::list<Splice> data_splices_;
  std::list<Splice> control_splices_;
  Timer timer_;
};

}  // namespace zeroband
