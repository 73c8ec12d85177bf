#include "collective/shares.h"

#include <algorithm>

namespace zeroband {
namespace {

// An unmeasured link is taken for as good as the best, so that it gets the load to prove itself.
std::vector<double> rates_of(std::span<const Uplink> uplinks) {
  double best = 1;
  for (const Uplink& uplink : uplinks) best = std::max(best, uplink.bytes_per_second);
  std::vector<double> rates;
  for (const Uplink& uplink : uplinks) {
    rates.push_back(uplink.bytes_per_second > 0 ? uplink.bytes_per_second : best);
  }
  return rates;
}

double extra_copies(size_t islands) { return std::max(1.0, static_cast<double>(islands) - 2); }

}  // namespace

std::vector<double> balance_shares(std::span<const Uplink> uplinks) {
  const std::vector<double> rates = rates_of(uplinks);
  std::vector<bool> owns;
  for (const Uplink& uplink : uplinks) owns.push_back(uplink.may_own);
  std::vector<double> shares(uplinks.size());
  // All owners finish together; one too slow to carry even its own values owns nothing.
  for (bool settled = false; !settled;) {
    double total_rate = 0;
    double copies = extra_copies(uplinks.size());
    for (size_t i = 0; i < rates.size(); ++i) {
      total_rate += owns[i] ? rates[i] : 0;
      copies += owns[i] ? 1 : 0;
    }
    settled = true;
    for (size_t i = 0; i < rates.size(); ++i) {
      shares[i] =
          owns[i] ? ((copies * rates[i] / total_rate) - 1) / extra_copies(uplinks.size()) : 0;
      if (shares[i] < 0) owns[i] = settled = false;
    }
  }
  return shares;
}

double slowest_time(std::span<const Uplink> uplinks, std::span<const double> shares) {
  const std::vector<double> rates = rates_of(uplinks);
  double slowest = 0;
  for (size_t i = 0; i < rates.size(); ++i) {
    slowest = std::max(slowest, (1 + (extra_copies(rates.size()) * shares[i])) / rates[i]);
  }
  return slowest;
}

size_t owner_of(uint32_t chunk_id, std::span<const double> shares) {
  // Multiples of the golden ratio, modulo one, fill the unit interval evenly at every length.
  double position = (chunk_id * 0x9e3779b9U) * 0x1p-32;
  size_t owner = 0;
  for (size_t i = 0; i < shares.size() && position >= 0; ++i) {
    if (shares[i] <= 0) continue;
    owner = i;
    position -= shares[i];
  }
  return owner;
}

}  // namespace zeroband
