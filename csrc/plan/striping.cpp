#include "plan/striping.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace zeroband {
namespace {

// More than it takes to keep a link full only overflows its queue. The second pipe lets a higher
// speed be seen.
constexpr double kPipesInFlight = 2;

}  // namespace

std::vector<size_t> least_backlogs(std::span<const double> windows, double pipe) {
  const auto width = [&](size_t index) { return std::max(windows[index], 1.0); };
  std::vector<size_t> order(windows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), width);
  double room = 0;
  size_t needed = 0;
  while (needed < order.size() && (pipe == 0 || room < kPipesInFlight * pipe)) {
    room += width(order[needed++]);
  }
  // A round ends with its last frame, so a narrow connection takes none that it would finish after
  // the others have sent the rest.
  std::vector<size_t> backlogs(windows.size(), kSpare);
  for (const size_t index : std::span(order).first(needed)) {
    backlogs[index] = static_cast<size_t>((room / width(index)) - (room / width(order.front())));
  }
  return backlogs;
}

}  // namespace zeroband
