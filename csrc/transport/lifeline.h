// Tells the death of a process from a reset by a firewall.
//
// The kernel resets a dead process's connection if it has unread bytes, as a control connection
// often has. So its dialler holds a second one, on which the acceptor never sends. A death always
// closes that in order, and a firewall does not.
#pragma once

#include "transport/connection.h"
#include "transport/handshake.h"

namespace zeroband {

class Lifeline {
 public:
  static bool is_meant_by(const Greeting& greeting) { return greeting.from_rank == kMark; }

  // The dialling end, beside the control connection with this id.
  Lifeline(Loop& loop, const Network& network, std::string address, Id resumption_id);
  // The accepting end. `on_death` may destroy it.
  Lifeline(Loop& loop, const Opened& accepted, Loop::Task on_death);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

 private:
  static constexpr uint32_t kMark = 1;

  void attach(Loop& loop, const Opened& opened, Loop::Task on_orderly_close);

  std::shared_ptr<Handshake> handshake_;
  std::shared_ptr<Connection> connection_;
  std::optional<Timer> timer_;
};

}  // namespace zeroband
