#include "membership/roster.h"

#include <limits>

namespace zeroband {

bool Roster::matches(const IslandRecord& island) const {
  return island.offer && island.model == state.model &&
         terms_difference(*island.offer, terms, true, amended_settings()).empty();
}

bool Roster::holds(const IslandRecord& island) const {
  // A newcomer has no use for a state that is being revised.
  const bool fetched = island.report().fetched == state.id && !state.revising;
  return state.id == 0 || ((island.report().state.id == state.id || fetched) && matches(island));
}

// If the others have trained on without it, they know nothing of its revision and it must follow
// them. The exception is a join that waits for the script's next model, which they too will reach.
bool Roster::ahead(const IslandRecord& island) const {
  const Report& report = island.report();
  return state.id != 0 && report.live && island.pending(OpKind::join) &&
         report.state.revision > state.revision &&
         (report.state.work >= state.work || report.operation->revises);
}

const Offer* Roster::offer() const {
  for (const IslandRecord& island : islands) {
    if (state.id != 0 && island.offer && holds(island)) return &*island.offer;
  }
  return nullptr;
}

const Order* Roster::amending() const {
  const Order* order = latest_order(orders, OrderKind::set);
  return order != nullptr && (state.id == 0 || order->scope == state.history) ? order : nullptr;
}

std::span<const Setting> Roster::amended_settings() const {
  const Order* order = amending();
  return order == nullptr ? std::span<const Setting>() : order->amendment.settings;
}

uint32_t Roster::min_islands() const {
  uint32_t most = 1;
  for (const IslandRecord& island : islands) most = std::max(most, island.profile.min_islands);
  return most;
}

uint16_t Roster::protocol() const {
  uint16_t newest =
      islands.empty() ? kProtocolVersions.newest : std::numeric_limits<uint16_t>::max();
  for (const IslandRecord& island : islands) {
    newest = std::min(newest, island.profile.versions.newest);
  }
  return newest;
}

Islands Roster::all() {
  return select([](const IslandRecord&) { return true; });
}

Islands Roster::participants() {
  Islands found = select([](const IslandRecord& island) { return island.view.taking_part; });
  std::ranges::sort(found, [](const IslandRecord* a, const IslandRecord* b) {
    return std::tie(a->view.seniority, a->name()) < std::tie(b->view.seniority, b->name());
  });
  return found;
}

IslandRecord* Roster::find(ConnectionId connection) {
  const auto found = std::ranges::find(islands, connection, &IslandRecord::connection);
  return found == islands.end() ? nullptr : &*found;
}

}  // namespace zeroband
