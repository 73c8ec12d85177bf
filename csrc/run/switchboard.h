// Gives a node its sockets and its clock.
#pragma once

#include "membership/node.h"
#include "net/mailbox.h"

namespace zeroband {

class Switchboard {
 public:
  static constexpr size_t kMaxSilentVisitors = 128;
  static constexpr size_t kMaxLines = 4096;

  // `after` runs whenever the node may have changed.
  Switchboard(Loop& loop, const Security& security, Node& node, std::function<void()> after);

  void accept(std::shared_ptr<Stream> stream);
  // Carries out the node's actions.
  void flush();
  // Nothing that the node has said is still on its way.
  [[nodiscard]] bool drained() const;
  void hang_up_all();

 private:
  struct Line {
    std::optional<Mailbox> mailbox;
    Time deadline{};  // To speak, to speak again, or to finish closing.
    bool spoke = false;
    bool closing = false;
  };

  Mailbox::Handlers handlers_for(ConnectionId id);
  void hang_up(ConnectionId id);
  void lose(ConnectionId id, Loss loss, const std::string& detail);
  void tick();

  Loop& loop_;
  const Security& security_;
  Node& node_;
  std::function<void()> after_;
  std::map<ConnectionId, Line> lines_;
  ConnectionId last_visitor_ = 0;
  Ticker ticker_;
};

// Asks the run at `address` about itself. Throws PeerError if it cannot.
Survey inquire(const Security& security, std::string address, const std::string& run, Time timeout);

}  // namespace zeroband
