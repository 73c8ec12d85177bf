#include "runtime/routes.h"

#include <numeric>

namespace zeroband {
namespace {

constexpr size_t kMaxRelays = 16;

using Ranks = std::set<uint32_t>;

// Chunk c of a call is held by rank c mod size in each island.
Ranks call_partners(const SessionConfig& self, const IslandView& other) {
  const size_t step = std::gcd(self.siblings.size(), other.addresses.size());
  Ranks ranks;
  for (size_t rank = self.rank % step; rank < other.addresses.size(); rank += step) {
    ranks.insert(static_cast<uint32_t>(rank));
  }
  return ranks;
}

// In an island of another layout, the ranks with which this one exchanges chunks.
struct Partners {
  Ranks round;
  Ranks transfer;
};

Partners partners_in(Id layout, const Mode& mode, const Tiling& tiling) {
  const LocalModel& own = *mode.model();
  Partners partners;
  for (const Chunk& chunk : tiling.chunks()) {
    if (tiling.holder(chunk, own.layout_id) == own.rank) {
      partners.round.insert(tiling.holder(chunk, layout));
    }
    if (mode.transfer_rank(tiling, chunk, own.layout_id) == own.rank) {
      partners.transfer.insert(mode.transfer_rank(tiling, chunk, layout));
    }
  }
  // Whether two islands can reach each other is judged before any state moves, by the round links.
  partners.round.insert(partners.transfer.begin(), partners.transfer.end());
  return partners;
}

Ranks replica_partners(const LocalModel& model) {
  Ranks ranks;
  for (const auto& group : model.offer.layout.groups) {
    if (std::ranges::binary_search(group, model.rank)) ranks.insert(group.begin(), group.end());
  }
  return ranks;
}

Ranks all_ranks(const SessionConfig& self) {
  Ranks all;
  for (uint32_t rank = 0; rank < self.siblings.size(); ++rank) all.insert(rank);
  return all;
}

}  // namespace

std::map<LinkKey, std::string> links_needed(const View& view, const SessionConfig& self,
                                            bool makes_calls, const Mode* mode,
                                            const Tiling* tiling) {
  const Id own_id = self.profile.id;
  std::map<LinkKey, std::string> links;
  const auto add = [&](Id island, const std::vector<std::string>& addresses, const Ranks& ranks,
                       Purpose purpose) {
    for (const uint32_t rank : ranks) {
      if (rank < addresses.size() && (island != own_id || rank != self.rank)) {
        links[{island, rank, purpose}] = addresses[rank];
      }
    }
  };
  const IslandView* own = view.find(own_id);
  if (own == nullptr) return links;
  if (makes_calls) add(own_id, self.siblings, all_ranks(self), Purpose::call);
  if (tiling != nullptr) {
    const Ranks replicas = replica_partners(*mode->model());
    add(own_id, self.siblings, replicas, Purpose::round);
    if (own->behind) add(own_id, self.siblings, replicas, Purpose::transfer);
  }
  std::map<Id, Partners> by_layout;  // Islands are often alike.
  for (const IslandView& other : view.islands) {
    if (other.id == own_id || other.role == Role::idle || own->role == Role::idle) continue;
    if (makes_calls) add(other.id, other.addresses, call_partners(self, other), Purpose::call);
    if (tiling == nullptr || !tiling->knows(other.layout)) continue;
    const auto [partners, added] = by_layout.try_emplace(other.layout);
    if (added) partners->second = partners_in(other.layout, *mode, *tiling);
    add(other.id, other.addresses, partners->second.round, Purpose::round);
    if (own->behind != other.behind) {
      add(other.id, other.addresses, partners->second.transfer, Purpose::transfer);
    }
  }
  return links;
}

std::vector<std::string> relays_in(const View& view, const SessionConfig& self) {
  std::vector<std::string> relays;
  const auto add = [&](const std::string& address) {
    if (address.empty() || relays.size() == kMaxRelays) return;
    if (std::ranges::find(relays, address) == relays.end()) relays.push_back(address);
  };
  // A site often cannot dial its own public address.
  const auto address_of = [&](Id island, const std::string& advertised) {
    return island == self.profile.id ? self.siblings.front() : advertised;
  };
  if (self.holds_seed) add(self.siblings.front());
  std::ranges::for_each(self.seeds, add);
  add(address_of(view.coordinator.id, view.coordinator.address));
  for (const IslandView& island : view.islands) {
    if (island.accepts && !island.addresses.empty()) {
      add(address_of(island.id, island.addresses.front()));
    }
  }
  return relays;
}

}  // namespace zeroband
