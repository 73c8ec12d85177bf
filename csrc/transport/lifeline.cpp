#include "transport/lifeline.h"

namespace zeroband {
namespace {

// A firewall forgets a connection that carries nothing.
constexpr std::chrono::seconds kLifelinePeriod{1};
constexpr std::chrono::seconds kLongestLifelineHandshake{10};

}  // namespace

Lifeline::Lifeline(Loop& loop, const Network& network, std::string address, Id resumption_id) {
  const Greeting greeting{.from_rank = kMark, .from_island = resumption_id};
  const auto maintain = [this, &loop, &network, greeting, address = std::move(address)] {
    if (connection_) return connection_->ping();
    if (handshake_ && clock_now() - handshake_->since() < kLongestLifelineHandshake) return;
    handshake_ =
        Handshake::dial(loop, network, address, greeting, [this, &loop](const Opened& opened) {
          handshake_.reset();
          if (opened.stream) attach(loop, opened, [] {});
        });
  };
  maintain();
  timer_.emplace(loop, kLifelinePeriod, maintain);
}

Lifeline::Lifeline(Loop& loop, const Opened& accepted, Loop::Task on_death) {
  attach(loop, accepted, std::move(on_death));
}

Lifeline::~Lifeline() {
  if (connection_) connection_->close();
}

void Lifeline::attach(Loop& loop, const Opened& opened, Loop::Task on_orderly_close) {
  connection_ = Connection::open(
      loop, opened.stream,
      {.on_header = [](const FrameHeader&) { return Reception(); },
       .next_frame = [] { return std::optional<Frame>(); },
       .on_closed =
           [this, on_orderly_close = std::move(on_orderly_close)](const PeerError& error) {
             connection_.reset();
             if (dynamic_cast<const ConnectionReset*>(&error) == nullptr) on_orderly_close();
           },
       .on_any_header = [](const FrameHeader&) {}});
}

}  // namespace zeroband
