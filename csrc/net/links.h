// A rank's links to other ranks. A link is one queue of frames, striped over several connections.
//
// Both ends dial, and every connection carries frames both ways, so a link works if either end
// accepts connections. Idle connections carry pings, and a silent one is replaced.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>

#include "net/connection.h"
#include "net/handshake.h"
#include "net/speedometer.h"

namespace zeroband {

struct LinkKey {
  uint64_t island = 0;
  uint32_t rank = 0;
  Purpose purpose = Purpose::exchange;
  auto operator<=>(const LinkKey&) const = default;
};

class Links {
 public:
  struct Handlers {
    std::function<Intake(const LinkKey&, const FrameHeader&)> on_header;
    std::function<void(const LinkKey&, Frame)> on_frame;
    std::function<void(const LinkKey&)> on_break;  // Frames may have been lost, either way.
  };
  struct Health {
    std::set<uint64_t> unreachable;  // Islands.
    bool settled = true;
  };
  // Frames are made as late as possible: when a connection is ready to take one.
  using LazyFrame = std::function<Frame()>;

  Links(Loop& loop, const Security& security, uint64_t island, uint32_t rank, uint32_t ranks,
        std::chrono::milliseconds timeout, Handlers handlers);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;

  // The links to keep up, with their peers' addresses; an empty one is not dialled.
  void want(const std::map<LinkKey, std::string>& addresses);
  void accept(Opened opened);
  void send(const LinkKey& key, LazyFrame frame);
  void drop_queued(Purpose purpose);
  // Offers paused frames again.
  void resume();
  void tick();
  // Each tick: measures the links, and chooses how many connections they use.
  void measure(bool busy);
  void end_operation();

  [[nodiscard]] bool up(const LinkKey& key) const;
  [[nodiscard]] size_t queued(const LinkKey& key) const;
  [[nodiscard]] Health health() const;
  [[nodiscard]] uint64_t bytes_sent() const { return bytes_sent_; }
  // To all other machines together; 0 until it is known.
  [[nodiscard]] double bytes_per_second() const { return speed_.bytes_per_second(); }

 private:
  using Time = std::chrono::milliseconds;
  struct Strand {
    std::shared_ptr<Handshake> handshake;
    std::shared_ptr<Connection> connection;
    bool dialled = false;
    Time since{};
    uint64_t delivered = 0;
    size_t least_backlog = 0;  // It takes a frame only while more than this many wait.

    // The acceptor's first ping says that the dialler has reached the right rank.
    [[nodiscard]] bool up() const { return connection && (!dialled || connection->greeted()); }
  };
  struct Link {
    std::optional<std::string> address;  // Set while the link is wanted.
    Time changed{};                      // When that was last set or cleared.
    Time heard{};
    Time next_dial{};
    Time back_off{};
    std::list<Strand> strands;
    std::deque<LazyFrame> queue;
    Speedometer speed;
  };
  using StrandRef = std::list<Strand>::iterator;

  void maintain(const LinkKey& key, Link& link);
  static uint64_t gauge(Link& link);
  [[nodiscard]] size_t strands_to_dial(const LinkKey& key, const Link& link) const;
  void dial(const LinkKey& key, Link& link);
  void attach(const LinkKey& key, StrandRef strand, std::shared_ptr<Stream> stream);
  void cut(const LinkKey& key, StrandRef strand);

  Loop& loop_;
  const Security& security_;
  uint64_t island_;
  uint32_t rank_;
  uint32_t ranks_;
  Time timeout_;
  Handlers handlers_;
  std::map<LinkKey, Link> links_;
  size_t remote_links_ = 0;
  Time ticked_;
  uint64_t bytes_sent_ = 0;
  Speedometer speed_;
};

}  // namespace zeroband
