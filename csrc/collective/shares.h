// Which island sums which chunk.
//
// Of n islands, one that owns a share f of the chunks sends and receives 1 + (n - 2) f times the
// model's bytes. Shares never change a result, only its speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace zeroband {

struct Uplink {
  bool may_own = true;
  double bytes_per_second = 0;  // 0 if not measured.
};

// Shares that sum to one and minimise the slowest island's time. One island must be able to own.
std::vector<double> balance_shares(std::span<const Uplink> uplinks);

// The time that shares take, in seconds for each byte of the model.
double slowest_time(std::span<const Uplink> uplinks, std::span<const double> shares);

// Any run of chunk ids is spread over the owners in proportion to their shares.
size_t owner_of(uint32_t chunk_id, std::span<const double> shares);

}  // namespace zeroband
