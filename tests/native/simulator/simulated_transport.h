// A transport that does all that transport/transport.h allows. Frames are delayed and overtake each
// other, a payload may come well after its header, and links break.
#pragma once

#include <deque>
#include <list>

#include "environment.h"
#include "transport/transport.h"

namespace zeroband::simulation {

class SimulatedTransport final : public Transport {
 public:
  SimulatedTransport(Environment& environment, Process& process, size_t slot, Id island,
                     uint32_t rank);
  SimulatedTransport(const SimulatedTransport&) = delete;
  SimulatedTransport& operator=(const SimulatedTransport&) = delete;
  // Its links fall silent, as after a power cut.
  ~SimulatedTransport() override;
  // As the kernel does when a process is killed.
  void close_links();
  // Whole chunks of state that have come from other islands that were still alive.
  [[nodiscard]] uint64_t state_bytes() const { return state_bytes_; }

  void listen(Handlers handlers) override { handlers_ = std::move(handlers); }
  void want(const std::map<LinkKey, std::string>& addresses) override;
  void use_relays(const std::vector<std::string>& relays) override { relays_ = relays; }
  void send(const LinkKey& key, LazyFrame frame) override;
  void wake(const LinkKey& /*key*/) override { flush_soon(); }
  void drop_queued(Purpose purpose) override;
  void resume() override;
  void tick(bool busy) override;

  [[nodiscard]] bool up(const LinkKey& key) const override;
  [[nodiscard]] size_t queued(const LinkKey& key) const override;
  [[nodiscard]] size_t bytes_arriving(const LinkKey& key) const override;
  [[nodiscard]] Health health() const override;
  [[nodiscard]] uint64_t bytes_sent() const override { return bytes_sent_; }
  [[nodiscard]] uint64_t bytes_received(Purpose purpose) const override;

 private:
  struct Incoming {
    Frame frame;
    Time due;
    std::optional<Buffer> into;  // Once the header has been taken.
    bool paused = false;
    double bytes_to_cross = 0;  // Over a link whose speed is limited.
  };
  // One life of a link, which its two ends share. The dialler is first.
  struct Connection {
    std::array<SimulatedTransport*, 2> ends;  // Null once that process is gone.
    std::array<size_t, 2> slots;
    std::array<std::list<Incoming>, 2> inboxes;  // In the order of sending.
    bool closed = false;
    std::vector<Hop> hops;  // A relay, or none.
  };
  struct Link {
    bool wanted = false;
    Time changed{};  // When it became wanted or unwanted.
    Time heard{};
    Time drained{};              // When nothing that it had sent was still under way.
    std::optional<Time> closed;  // When its direct connection was, if it has had none since.
    std::list<LazyFrame> queue;
    std::shared_ptr<Connection> connection;
    size_t side = 0;
  };

  [[nodiscard]] LinkKey key_at_peer(const LinkKey& key) const {
    return {island_, rank_, key.purpose};
  }
  void dial(const LinkKey& key, Link& link);
  [[nodiscard]] std::optional<Hop> relay_to(const SimulatedTransport& peer) const;
  void watch(const LinkKey& key, Link& link);
  void let_bytes_cross(const LinkKey& key, Link& link);
  void flush_soon();
  void flush(const LinkKey& key, Link& link);
  Time delay_of(const LinkKey& key, const FrameHeader& header);
  void receive_at(Time due, const LinkKey& key);
  void receive(const LinkKey& key, Link& link);
  // True if the frame is done with.
  bool offer(const LinkKey& key, Incoming& incoming);

  Environment& environment_;
  Process& process_;
  size_t slot_;
  Id island_;
  uint32_t rank_;
  Handlers handlers_;
  std::vector<std::string> relays_;
  std::map<LinkKey, Link> links_;
  Time ticked_;
  bool flush_due_ = false;
  bool accepts_ = false;
  uint64_t bytes_sent_ = 0;
  uint64_t state_bytes_ = 0;
  std::map<Purpose, uint64_t> bytes_received_;
};

}  // namespace zeroband::simulation
