#include "run/routes.h"

#include <numeric>

namespace zeroband {
namespace {

// Chunk c of a call is held by rank c mod size in each island.
std::set<uint32_t> call_partners(const Position& self, const Place& other) {
  const size_t step = std::gcd(self.siblings.size(), other.addresses.size());
  std::set<uint32_t> ranks;
  for (size_t rank = self.rank % step; rank < other.addresses.size(); rank += step) {
    ranks.insert(static_cast<uint32_t>(rank));
  }
  return ranks;
}

std::set<uint32_t> round_partners(const Holding& holding, const Tiling& tiling, Id layout) {
  std::set<uint32_t> ranks;
  if (!holding.rules.outer_step) ranks.insert(holding.rank);  // Snapshots go rank to rank.
  for (const Chunk& chunk : tiling.chunks()) {
    if (tiling.holder(chunk, holding.layout_id) == holding.rank) {
      ranks.insert(tiling.holder(chunk, layout));
    }
  }
  return ranks;
}

std::set<uint32_t> replica_partners(const Holding& holding) {
  std::set<uint32_t> ranks;
  for (const auto& group : holding.offer.layout.groups) {
    if (std::ranges::binary_search(group, holding.rank)) ranks.insert(group.begin(), group.end());
  }
  return ranks;
}

std::set<uint32_t> all_ranks(const Position& self) {
  std::set<uint32_t> all;
  for (uint32_t rank = 0; rank < self.siblings.size(); ++rank) all.insert(rank);
  return all;
}

}  // namespace

std::map<LinkKey, std::string> links_needed(const View& view, const Position& self,
                                            bool makes_calls, const Holding* holding,
                                            const Tiling* tiling) {
  std::map<LinkKey, std::string> links;
  const auto add = [&](Id island, const std::vector<std::string>& addresses,
                       const std::set<uint32_t>& ranks, Purpose purpose) {
    for (const uint32_t rank : ranks) {
      if (rank < addresses.size() && (island != self.island || rank != self.rank)) {
        links[{island, rank, purpose}] = addresses[rank];
      }
    }
  };
  const Place* own = view.find(self.island);
  if (own == nullptr) return links;
  if (makes_calls) add(self.island, self.siblings, all_ranks(self), Purpose::exchange);
  if (tiling != nullptr) {
    const auto replicas = replica_partners(*holding);
    add(self.island, self.siblings, replicas, Purpose::exchange);
    if (own->behind) add(self.island, self.siblings, replicas, Purpose::transfer);
  }
  std::map<Id, std::set<uint32_t>> partners;  // By layout: islands are often alike.
  for (const Place& other : view.places) {
    if (other.id == self.island || other.role == Role::idle || own->role == Role::idle) continue;
    if (makes_calls) add(other.id, other.addresses, call_partners(self, other), Purpose::exchange);
    if (tiling == nullptr || !tiling->knows(other.layout)) continue;
    if (!partners.contains(other.layout)) {
      partners[other.layout] = round_partners(*holding, *tiling, other.layout);
    }
    add(other.id, other.addresses, partners[other.layout], Purpose::exchange);
    if (own->behind != other.behind) {
      add(other.id, other.addresses, partners[other.layout], Purpose::transfer);
    }
  }
  return links;
}

}  // namespace zeroband
