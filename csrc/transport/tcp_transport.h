// A rank's links to other ranks, over TCP and TLS.
#pragma once

#include "transport/relay_listener.h"
#include "transport/tcp_link.h"

namespace zeroband {

class TcpTransport final : public Transport {
 public:
  // `ranks` is the size of this rank's island.
  TcpTransport(Loop& loop, const Network& network, Id island, uint32_t rank, uint32_t ranks,
               Time timeout);

  void accept(Opened opened);

  void listen(Handlers handlers) override { context_.handlers = std::move(handlers); }
  void want(const std::map<LinkKey, std::string>& addresses) override;
  void use_relays(const std::vector<std::string>& relays) override { context_.relays = relays; }
  void send(const LinkKey& key, LazyFrame frame) override { link(key).send(std::move(frame)); }
  void wake(const LinkKey& key) override { link(key).wake(); }
  void drop_queued(Purpose purpose) override;
  void resume() override;
  void tick(bool busy) override;
  void begin_measuring() override { measure(false); }
  void end_measuring() override;

  [[nodiscard]] bool up(const LinkKey& key) const override;
  [[nodiscard]] size_t queued(const LinkKey& key) const override;
  [[nodiscard]] size_t bytes_arriving(const LinkKey& key) const override;
  [[nodiscard]] Health health() const override;
  [[nodiscard]] std::vector<Speed> speeds() const override;
  [[nodiscard]] uint64_t bytes_sent() const override { return context_.bytes_sent; }
  [[nodiscard]] uint64_t bytes_received(Purpose purpose) const override {
    return context_.bytes_received.at(static_cast<size_t>(purpose));
  }
  [[nodiscard]] double bytes_per_second() const override { return speed_.bytes_per_second(); }

 private:
  TcpLink& link(const LinkKey& key) { return links_.try_emplace(key, context_, key).first->second; }
  void drop_idle_links();
  void measure(bool busy);

  LinkContext context_;
  uint32_t ranks_;
  std::map<LinkKey, TcpLink> links_;
  RelayListener listener_;
  Time ticked_;
  bool accepts_ = false;
  BandwidthMeter speed_;
};

}  // namespace zeroband
