// A transport and an executor that a test drives by hand.
#pragma once

#include <deque>

#include "base/executor.h"
#include "transport/transport.h"

namespace zeroband {

class RecordingTransport final : public Transport, public Executor {
 public:
  using Sent = std::vector<std::pair<LinkKey, Frame>>;

  void listen(Handlers handlers) override { handlers_ = std::move(handlers); }
  void want(const std::map<LinkKey, std::string>& /*addresses*/) override {}
  void send(const LinkKey& key, LazyFrame frame) override {
    queues_[key].push_back(std::move(frame));
  }
  void wake(const LinkKey& /*key*/) override {}
  void drop_queued(Purpose purpose) override {
    std::erase_if(queues_, [&](const auto& entry) { return entry.first.purpose == purpose; });
  }
  void resume() override {}
  void tick(bool /*busy*/) override {}
  [[nodiscard]] bool up(const LinkKey& /*key*/) const override { return true; }
  [[nodiscard]] size_t queued(const LinkKey& /*key*/) const override { return 0; }
  [[nodiscard]] size_t bytes_arriving(const LinkKey& /*key*/) const override { return 0; }
  [[nodiscard]] Health health() const override { return {}; }
  [[nodiscard]] uint64_t bytes_sent() const override { return 0; }
  [[nodiscard]] uint64_t bytes_received(Purpose /*purpose*/) const override { return 0; }

  void post(Task task) override { tasks_.push_back(std::move(task)); }
  void offload(Task work, Task done) override {
    post(std::move(work));
    post(std::move(done));
  }

  void run_tasks() {
    for (; !tasks_.empty(); tasks_.pop_front()) tasks_.front()();
  }

  // Runs tasks and takes frames until there are no more.
  Sent drain() {
    Sent sent;
    do {
      run_tasks();
      for (auto& [key, queue] : queues_) {
        for (std::optional<Frame> frame; !queue.empty() && (frame = queue.front()());) {
          frame->header.length = static_cast<uint32_t>(frame->payload.size());
          sent.emplace_back(key, std::move(*frame));
          queue.pop_front();
        }
      }
    } while (!tasks_.empty());
    return sent;
  }

  // As a connection does. A frame that would be paused is dropped.
  void receive(const LinkKey& from, const FrameHeader& header,
               std::span<const std::byte> payload) const {
    check(header);
    if (!header.has_reader()) return;
    const Reception reception = handlers_.on_header(from, header);
    if (reception.kind != Reception::Kind::read) return;
    if (reception.into.size() != payload.size()) throw PeerError("a frame of the wrong length");
    std::ranges::copy(payload, reception.into.data());
    handlers_.on_frame(from, {header, reception.into});
  }
  void break_link(const LinkKey& link) const { handlers_.on_break(link); }

 private:
  Handlers handlers_;
  std::map<LinkKey, std::deque<LazyFrame>> queues_;
  std::deque<Task> tasks_;
};

}  // namespace zeroband
