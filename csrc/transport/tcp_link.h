// One link over TCP: a queue of frames, striped over several connections.
//
// Both ends dial, and every connection carries frames both ways, so a link works if either end
// accepts connections. While neither gets through, the island with the lower id dials through
// relays. Idle connections carry pings, and a silent one is replaced. What a broken connection had
// not delivered goes over the others.
#pragma once

#include <list>

#include "transport/bandwidth_meter.h"
#include "transport/connection.h"
#include "transport/handshake.h"
#include "transport/resend.h"

namespace zeroband {

// What all links of one rank share.
struct LinkContext {
  Loop& loop;
  const Network& network;
  Id island;
  uint32_t rank;
  Time timeout;
  Transport::Handlers handlers;
  std::vector<std::string> relays;  // The best first.
  std::map<Id, Time> shunned_at;    // When the direct path to an island last proved to drop frames.
  bool lost_relayed = false;        // A connection through a relay, since the last tick.
  uint64_t links_made = 0;
  uint64_t bytes_sent = 0;                                                     // To other islands.
  std::array<uint64_t, static_cast<size_t>(Purpose::relay)> bytes_received{};  // By purpose.
};

class TcpLink {
 public:
  TcpLink(LinkContext& context, LinkKey key);
  TcpLink(const TcpLink&) = delete;
  TcpLink& operator=(const TcpLink&) = delete;

  // With no address the link is not wanted. `rivals` is the number of links, this one included,
  // that divide the island's connections among them.
  void want(std::optional<std::string> address, size_t rivals);
  void accept(Opened opened);
  void send(LazyFrame frame);
  void wake();
  void drop_queued();
  void resume();
  // Pings, replaces silent connections and dials.
  void maintain();
  // This process was stopped, so the silence until now was its own.
  void excuse_silence() { heard_ = direct_at_ = clock_now(); }
  // Chooses which connections take frames. Returns the bytes delivered since the last call.
  uint64_t measure(bool busy);
  void end_measuring() { speed_.end_operation(); }
  [[nodiscard]] double bytes_per_second() const { return speed_.bytes_per_second(); }
  // In seconds; 0 on loopback.
  [[nodiscard]] double round_trip() const { return round_trip_; }

  [[nodiscard]] bool wanted() const { return address_.has_value(); }
  [[nodiscard]] bool up() const;
  [[nodiscard]] bool timed_out() const { return clock_now() - heard_ > context_.timeout; }
  // It was direct until it was closed, and the peer has had time to dial again.
  [[nodiscard]] bool hung_up() const { return redial_due_ && clock_now() > *redial_due_; }
  // Frames have been on their way to the peer for a while, without a gap.
  [[nodiscard]] bool backlogged() const;
  // The other end dials through relays, so this one must be parked there.
  [[nodiscard]] bool awaits_relay() const { return needs_relay() && !dials_relays(); }
  // Only while it is up.
  [[nodiscard]] Route route() const;
  [[nodiscard]] size_t queued() const { return queue_.size(); }
  [[nodiscard]] size_t bytes_arriving() const;
  // Nothing would be lost with it, but a download's requests and answers.
  [[nodiscard]] bool idle() const;

 private:
  struct Stripe {
    std::shared_ptr<Handshake> handshake;
    std::shared_ptr<Connection> connection;
    Route route;
    bool dialled = false;
    bool faulty = false;  // It has carried a frame that was refused, and would be again.
    Time since{};
    Time round_trip{};  // From end to end. The acceptor can only judge it by the handshake.
    std::optional<Time> peer_timeout;
    Unacknowledged unacknowledged;
    uint64_t acknowledged_bytes = 0;
    uint64_t delivered = 0;
    size_t least_backlog = 0;  // It takes a frame only while more than this many wait.

    // The acceptor's first ping says that the dialler has reached the right rank.
    [[nodiscard]] bool up() const { return connection && (!dialled || connection->greeted()); }
    [[nodiscard]] bool relayed() const { return !route.relay.empty(); }
    // If not, the socket's own figures describe only the first leg.
    [[nodiscard]] bool has_one_leg() const { return !relayed() && !route.proxied; }
  };
  using StripeRef = std::list<Stripe>::iterator;

  [[nodiscard]] bool needs_relay() const;
  [[nodiscard]] bool shuns_direct() const;
  [[nodiscard]] bool dials_relays() const { return context_.island < key_.island; }
  [[nodiscard]] const Stripe* best_stripe() const;
  [[nodiscard]] size_t stripes_for(const Stripe& measured) const;
  [[nodiscard]] size_t direct_stripes_to_dial() const;
  void dial();
  void dial_relays();
  void dial_up_to(size_t count, const std::string& relay);
  void attach(StripeRef stripe, Opened opened);
  void on_closed(StripeRef stripe);
  void cut(StripeRef stripe);
  std::optional<std::string> note_route(Time now);
  [[nodiscard]] PingFields ping_fields() const;
  void keep_alive(const Stripe& stripe, const PingFields& ping, Time now);
  void note_silence(const Stripe& stripe);

  [[nodiscard]] bool has_frames_for(const Stripe& stripe) const;
  std::optional<Frame> next_frame(Stripe& stripe);
  void on_acknowledgement(Stripe& stripe, const FrameHeader& header);
  Reception on_header(const FrameHeader& header);
  void on_frame(Frame frame);
  [[nodiscard]] uint64_t lowest_open_serial() const;

  LinkContext& context_;
  LinkKey key_;
  std::optional<std::string> address_;
  size_t rivals_ = 1;
  Time changed_{};  // When it last became wanted or unwanted.
  Time heard_{};
  Time direct_at_{};  // When it last had a connection without a relay.
  Time relayed_at_{};
  // Once a direct connection has closed: when another should be up.
  std::optional<Time> redial_due_;
  Time next_dial_{};
  Time back_off_{};
  Time next_relay_dial_{};
  size_t relays_tried_ = 0;
  std::list<Stripe> stripes_;
  BandwidthMeter speed_;
  double round_trip_ = 0;

  std::deque<LazyFrame> queue_;
  std::map<uint64_t, Frame> to_resend_;  // By serial. They go before the queue.
  uint64_t next_serial_;
  TakenSerials taken_;
  Time drained_at_{};
  std::optional<Time> silent_at_;  // The first loss to silence since a frame last got through.
  Time last_silent_at_{};
  bool broken_ = false;  // The handlers have yet to hear that frames were lost.
};

}  // namespace zeroband
