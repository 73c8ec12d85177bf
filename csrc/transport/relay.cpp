#include "transport/relay.h"

#include <sys/resource.h>

#include <algorithm>

namespace zeroband {
namespace {

constexpr size_t kMaxRelaySockets = 8192;
constexpr size_t kScratchBytes = size_t{256} * 1024;
constexpr std::chrono::seconds kLongestRequest{5};
constexpr std::chrono::seconds kLongestParking{60};

// The rest are left to the process's own links, and to its script.
size_t half_of_the_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 2;
}

}  // namespace

Relay::Relay(Loop& loop, const Network& network, std::function<std::string()> coordinator)
    : loop_(loop),
      network_(network),
      coordinator_(std::move(coordinator)),
      max_sockets_(std::min(kMaxRelaySockets, half_of_the_descriptors())),
      scratch_(Buffer::allocate(kScratchBytes)),
      timer_(loop, Time(250), [this] { tick(); }) {}

void Relay::accept(const Opened& opened) {
  const Greeting& greeting = opened.greeting;
  Socket socket = opened.stream->release();
  const auto other = std::ranges::find_if(waiting_, [&](const Waiting& each) {
    return each.greeting.purpose != greeting.purpose && !each.to_coordinator &&
           each.greeting.to_island == greeting.to_island &&
           each.greeting.to_rank == greeting.to_rank && each.socket.is_quiet();
  });
  if (spliced_sockets() >= max_sockets_) return;
  if (other != waiting_.end()) {
    splice(std::move(other->socket), std::move(socket));
    waiting_.erase(other);
    return;
  }
  if (!waiting_.empty() && waiting_.size() + spliced_sockets() >= max_sockets_) {
    waiting_.pop_back();
  }
  waiting_.push_front({std::move(socket), greeting, clock_now()});
  if (greeting.to_island == 0) lead_to_coordinator(waiting_.begin());
}

void Relay::lead_to_coordinator(std::list<Waiting>::iterator waiting) {
  const std::string address = coordinator_();
  if (address.empty()) {
    waiting_.erase(waiting);
    return;
  }
  waiting->to_coordinator =
      Handshake::tunnel(loop_, network_, address, [this, waiting](const Opened& opened) {
        if (opened.stream && waiting->socket.send_byte()) {
          control_splices_.emplace_back(loop_, std::move(waiting->socket), opened.stream->release(),
                                        std::span(scratch_.data(), scratch_.size()));
        }
        waiting_.erase(waiting);
      });
}

void Relay::splice(Socket first, Socket second) {
  if (!first.send_byte() || !second.send_byte()) return;
  data_splices_.emplace_back(loop_, std::move(first), std::move(second),
                             std::span(scratch_.data(), scratch_.size()));
}

bool Relay::carries_control() const {
  return !std::ranges::all_of(control_splices_, &Splice::over);
}

size_t Relay::spliced_sockets() const {
  return 2 * (data_splices_.size() + control_splices_.size());
}

void Relay::tick() {
  data_splices_.remove_if(std::mem_fn(&Splice::over));
  control_splices_.remove_if(std::mem_fn(&Splice::over));
  waiting_.remove_if([](const Waiting& each) {
    const bool parked = each.greeting.purpose == Purpose::park;
    return clock_now() - each.since > (parked ? kLongestParking : kLongestRequest) ||
           !each.socket.is_quiet();
  });
}

}  // namespace zeroband
