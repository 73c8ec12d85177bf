// Opening a connection, from either end.
//
// Through a relay there are two handshakes on one socket. The first proves the token to the relay
// and names the peer. The relay answers with one plain byte once it has spliced the two, and the
// second then runs from end to end.
#pragma once

#include "protocol/frames.h"
#include "protocol/route.h"
#include "transport/connector.h"

namespace zeroband {

struct Opened {
  std::shared_ptr<Stream> stream;  // Null on failure.
  Greeting greeting;
  Route route;
  Time took{};  // From the start of the last handshake: a few round trips.
  ConnectionError error = ConnectionError::unreachable;
  std::string detail;
  bool incompatible = false;  // The peer is a release with no protocol version in common.
};

// Calls `done` once, on the loop and never from within the function that makes it, unless it is
// destroyed first. The owner sets the deadline.
class Handshake : public std::enable_shared_from_this<Handshake> {
 public:
  using Done = std::function<void(Opened)>;

  // The address may lead through a relay: see protocol/route.h.
  static std::shared_ptr<Handshake> dial(Loop& loop, const Network& network,
                                         const std::string& address, Greeting greeting, Done done);
  static std::shared_ptr<Handshake> accept(Loop& loop, const Security& security, Socket socket,
                                           Done done);
  // Waits at a relay until someone asks it for this rank, and then accepts that connection.
  static std::shared_ptr<Handshake> park(Loop& loop, const Network& network,
                                         const std::string& relay, Id island, uint32_t rank,
                                         Done done);
  // A plain stream to a coordinator, on which nothing has been said yet.
  static std::shared_ptr<Handshake> tunnel(Loop& loop, const Network& network,
                                           const std::string& address, Done done);

  Handshake(Loop& loop, const Security& security, Done done)
      : loop_(loop), security_(security), done_(std::move(done)) {}

  [[nodiscard]] bool peer_has_spoken() const { return phase_ > Phase::read_preamble; }
  [[nodiscard]] bool waits_at_relay() const { return phase_ == Phase::spliced; }
  [[nodiscard]] bool has_passed_relay() const { return !opened_.route.relay.empty() && !request_; }
  // When its present handshake began.
  [[nodiscard]] Time since() const { return since_; }

 private:
  enum class Phase : uint8_t { write_preamble, read_preamble, tls, greeting, spliced };
  enum class Role : uint8_t { dialler, acceptor, none };  // In the handshake with the peer.

  void connect(const Network& network, std::string address);
  void begin(Socket socket);
  void advance();
  bool step();
  bool greet();
  bool move(std::span<std::byte> record, bool writing);
  void conclude();

  Loop& loop_;
  const Security& security_;
  Done done_;
  Role role_ = Role::dialler;
  std::optional<Greeting> request_;  // To a relay, until that has spliced.
  Phase phase_ = Phase::write_preamble;
  Time since_ = clock_now();
  size_t moved_ = 0;
  Preamble theirs_;
  Opened opened_;
  std::string proxy_name_;
  std::shared_ptr<Connector> connector_;
  std::shared_ptr<Stream> stream_;
  std::optional<DescriptorWatch> watch_;
};

}  // namespace zeroband
