// How frames get from one rank to another. The all-reduce and the state transfer know only this.
//
// A link is a queue of frames to one other rank, for one purpose. Frames on a link may overtake
// each other. They are lost only when the link breaks, and an end that waits for them hears of
// that. Everything here runs on one thread, and no handler runs from within a call of the
// transport, other than tick().
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "protocol/frames.h"
#include "protocol/route.h"

namespace zeroband {

struct LinkKey {
  Id island = 0;
  uint32_t rank = 0;
  Purpose purpose = Purpose::round;
  auto operator<=>(const LinkKey&) const = default;
};

// What to do with the payload that follows a header.
struct Reception {
  enum class Kind : uint8_t {
    read,
    skip,
    pause,  // The frame is early. The sender is held back until resume() asks again.
  };
  Kind kind = Kind::skip;
  Buffer into;  // For `read`: as long as the header says.
};

// Makes a frame when the link is ready to take it. If it has none yet, it stays first in the queue
// and is asked again after wake().
using LazyFrame = std::function<std::optional<Frame>()>;

class Transport {
 public:
  // The first two may throw PeerError, which breaks the link.
  struct Handlers {
    std::function<Reception(const LinkKey&, const FrameHeader&)> on_header;
    std::function<void(const LinkKey&, Frame)> on_frame;
    std::function<void(const LinkKey&)> on_break;  // Frames may have been lost, either way.
  };
  struct Health {
    std::set<Id> unreachable;  // Islands to which a wanted link has been down for the timeout.
    bool settled = true;       // Each wanted link is either up or counted above.
    bool accepts = false;      // Another island has dialled this rank.
    std::set<Id> backlogged;   // Islands to which an all-reduce's frames have long been under way.
    std::map<Id, Route> routes;  // To the islands with a link that is up and not simply direct.
    // Islands whose direct connections have all been closed, and that have had time to dial again.
    std::set<Id> hung_up;
  };

  virtual ~Transport() = default;

  virtual void listen(Handlers handlers) = 0;
  // The links to keep up, with their peers' addresses; an empty one is not dialled.
  virtual void want(const std::map<LinkKey, std::string>& addresses) = 0;
  // The addresses through which to reach peers that cannot be reached directly, the best first.
  virtual void use_relays(const std::vector<std::string>& /*relays*/) {}
  virtual void send(const LinkKey& key, LazyFrame frame) = 0;
  virtual void wake(const LinkKey& key) = 0;
  virtual void drop_queued(Purpose purpose) = 0;
  // Offers paused frames again.
  virtual void resume() = 0;
  // Keeps the links alive. `busy` says that an all-reduce is loading them, so that their speed
  // can be measured.
  virtual void tick(bool busy) = 0;
  // Speed is measured from the start of an all-reduce to the end of its operation.
  virtual void begin_measuring() {}
  virtual void end_measuring() {}

  [[nodiscard]] virtual bool up(const LinkKey& key) const = 0;
  [[nodiscard]] virtual size_t queued(const LinkKey& key) const = 0;
  // What has come so far of the payloads that are still being read.
  [[nodiscard]] virtual size_t bytes_arriving(const LinkKey& key) const = 0;
  [[nodiscard]] virtual Health health() const = 0;
  // To other islands.
  [[nodiscard]] virtual uint64_t bytes_sent() const = 0;
  // From any rank, and counted as they come, so that a slow link shows progress within a frame.
  [[nodiscard]] virtual uint64_t bytes_received(Purpose purpose) const = 0;
  // To all other machines together; 0 until it is known.
  [[nodiscard]] virtual double bytes_per_second() const { return 0; }
  // Of the links for rounds.
  [[nodiscard]] virtual std::vector<Speed> speeds() const { return {}; }
};

}  // namespace zeroband
