// Opening a connection, from either end.
#pragma once

#include <list>
#include <optional>

#include "protocol/frames.h"
#include "transport/stream.h"

namespace zeroband {

struct Opened {
  std::shared_ptr<Stream> stream;  // Null on failure.
  Greeting greeting;
  ConnectionError error = ConnectionError::unreachable;
  std::string detail;
  bool incompatible = false;  // The peer is a release with no protocol version in common.
};

// Calls `done` once, on the loop and never from within dial() or accept(), unless it is destroyed
// first. The owner sets the deadline.
class Handshake : public std::enable_shared_from_this<Handshake> {
 public:
  using Done = std::function<void(Opened)>;

  static std::shared_ptr<Handshake> dial(Loop& loop, const Security& security,
                                         const std::string& address, Greeting greeting, Done done);
  static std::shared_ptr<Handshake> accept(Loop& loop, const Security& security, Socket socket,
                                           Done done);

  Handshake(Loop& loop, const Security& security, Done done, bool dialled)
      : loop_(loop), security_(security), done_(std::move(done)), dialled_(dialled) {}

  [[nodiscard]] bool peer_has_spoken() const { return phase_ > Phase::read_preamble; }

 private:
  enum class Phase : uint8_t { write_preamble, read_preamble, tls, greeting };

  // A name may have several addresses, and one may be a black hole, so all are tried at once.
  struct Candidate {
    Socket socket;
    std::optional<DescriptorWatch> watch;
  };

  void connect(const std::vector<SocketAddress>& addresses);
  void on_connected(std::list<Candidate>::iterator candidate);
  void note_failure(int error);
  void begin(Socket socket);
  void advance();
  bool step();
  bool move(std::span<std::byte> record, bool writing);
  void conclude();

  Loop& loop_;
  const Security& security_;
  Done done_;
  bool dialled_;
  Phase phase_ = Phase::write_preamble;
  size_t moved_ = 0;
  Preamble theirs_;
  Opened opened_;
  std::list<Candidate> candidates_;
  std::shared_ptr<Stream> stream_;
  std::optional<DescriptorWatch> watch_;
};

}  // namespace zeroband
