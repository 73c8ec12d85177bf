// Which of a link's connections take its frames.
#pragma once

#include <cstddef>
#include <limits>
#include <span>
#include <vector>

namespace zeroband {

constexpr size_t kSpare = std::numeric_limits<size_t>::max();

// For each connection, the number of waiting frames that it leaves to the others: 0 for the widest,
// and kSpare for those that the link does not need. A window is the bytes that one may have in
// flight. `bandwidth_delay` is the link's speed times its round trip, or 0 if that is not known.
std::vector<size_t> least_backlogs(std::span<const double> windows, double bandwidth_delay);

}  // namespace zeroband
