// One link over TCP: a queue of frames, striped over several connections.
//
// Both ends dial, and every connection carries frames both ways, so a link works if either end
// accepts connections. Idle connections carry pings, and a silent one is replaced.
#pragma once

#include <deque>
#include <list>

#include "transport/bandwidth_meter.h"
#include "transport/connection.h"
#include "transport/handshake.h"

namespace zeroband {

// What all links of one rank share.
struct LinkContext {
  Loop& loop;
  const Security& security;
  Id island;
  uint32_t rank;
  Time timeout;
  Transport::Handlers handlers;
  uint64_t bytes_sent = 0;  // To other islands.
};

class TcpLink {
 public:
  TcpLink(LinkContext& context, LinkKey key) : context_(context), key_(key) {}
  TcpLink(const TcpLink&) = delete;
  TcpLink& operator=(const TcpLink&) = delete;

  // With no address the link is not wanted. `rivals` is the number of links, this one included,
  // that divide the island's connections among them.
  void want(std::optional<std::string> address, size_t rivals);
  void accept(std::shared_ptr<Stream> stream);
  void send(LazyFrame frame);
  void wake();
  void drop_queued() { queue_.clear(); }
  void resume();
  // Pings, replaces silent connections and dials.
  void maintain();
  // This process was stopped, so the silence until now was its own.
  void excuse_silence() { heard_ = clock_now(); }
  // Chooses which connections take frames. Returns the bytes delivered since the last call.
  uint64_t measure(bool busy);
  void end_measuring() { speed_.end_operation(); }

  [[nodiscard]] bool wanted() const { return address_.has_value(); }
  [[nodiscard]] bool up() const;
  [[nodiscard]] bool timed_out() const { return clock_now() - heard_ > context_.timeout; }
  [[nodiscard]] size_t queued() const { return queue_.size(); }
  // Nothing would be lost with it.
  [[nodiscard]] bool idle() const;

 private:
  struct Stripe {
    std::shared_ptr<Handshake> handshake;
    std::shared_ptr<Connection> connection;
    bool dialled = false;
    Time since{};
    uint64_t delivered = 0;
    size_t least_backlog = 0;  // It takes a frame only while more than this many wait.

    // The acceptor's first ping says that the dialler has reached the right rank.
    [[nodiscard]] bool up() const { return connection && (!dialled || connection->greeted()); }
  };
  using StripeRef = std::list<Stripe>::iterator;

  [[nodiscard]] size_t stripes_to_dial() const;
  void dial();
  void attach(StripeRef stripe, std::shared_ptr<Stream> stream);
  std::optional<Frame> next_frame(const Stripe& stripe);
  void cut(StripeRef stripe);

  LinkContext& context_;
  LinkKey key_;
  std::optional<std::string> address_;
  size_t rivals_ = 1;
  Time changed_{};  // When it last became wanted or unwanted.
  Time heard_{};
  Time next_dial_{};
  Time back_off_{};
  std::list<Stripe> stripes_;
  std::deque<LazyFrame> queue_;
  BandwidthMeter speed_;
};

}  // namespace zeroband
