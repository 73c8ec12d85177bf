#include "runtime/export_listener.h"

#include "runtime/routes.h"

namespace zeroband {
namespace {

constexpr size_t kMaxWaitingExports = 4;
constexpr Time kParkingPeriod{200};

}  // namespace

Greeting export_greeting(Id island, uint32_t rank) {
  return {.purpose = Purpose::model,
          .to_rank = rank,
          .to_island = mix(island, static_cast<Id>(Purpose::model))};
}

ExportListener::ExportListener(Loop& loop, const Network& network, SessionConfig config,
                               const StatusCell& status)
    : config_(std::move(config)),
      status_(status),
      expected_(export_greeting(config_.profile.id, config_.rank)),
      relays_(loop, network, expected_.to_island, config_.rank,
              Time(config_.profile.heartbeat_timeout_ms),
              [this](const Opened& opened) { accept(opened); }),
      timer_(loop, kParkingPeriod, [this] { tick(); }) {}

void ExportListener::accept(const Opened& opened) {
  const Greeting& greeting = opened.greeting;
  if (greeting.purpose != expected_.purpose || greeting.to_island != expected_.to_island ||
      greeting.to_rank != expected_.to_rank) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  accepted_.emplace_back(opened.stream);
  if (accepted_.size() > kMaxWaitingExports) accepted_.pop_front();
}

std::optional<BlockingStream> ExportListener::take() {
  const std::scoped_lock lock(mutex_);
  if (accepted_.empty()) return std::nullopt;
  BlockingStream first = std::move(accepted_.front());
  accepted_.pop_front();
  return first;
}

void ExportListener::tick() {
  const std::shared_ptr<const View> view = status_.view();
  const IslandView* own = view->find(config_.profile.id);
  const bool wanted = own != nullptr && own->exports && !status_.read().failure;
  relays_.maintain(wanted ? relays_in(*view, config_) : std::vector<std::string>());
}

}  // namespace zeroband
