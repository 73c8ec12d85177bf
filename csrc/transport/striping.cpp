#include "transport/striping.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace zeroband {
namespace {

// More in flight than the bandwidth-delay product only overflows the link's queue. Allow twice
// the measured product, or the estimate could never rise.
constexpr double kProductsInFlight = 2;

}  // namespace

std::vector<size_t> least_backlogs(std::span<const double> windows, double bandwidth_delay) {
  const auto width = [&](size_t index) { return std::max(windows[index], 1.0); };
  std::vector<size_t> order(windows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), width);
  double room = 0;
  size_t needed = 0;
  while (needed < order.size() &&
         (bandwidth_delay == 0 || room < kProductsInFlight * bandwidth_delay)) {
    room += width(order[needed++]);
  }
  // A round ends with its last frame. While a connection sends one frame, the link as a whole sends
  // room / width of them. So a narrow connection takes a frame only if enough others are waiting
  // to keep the link busy for that long, or the round would wait for it alone.
  std::vector<size_t> backlogs(windows.size(), kSpare);
  for (const size_t index : std::span(order).first(needed)) {
    backlogs[index] = static_cast<size_t>((room / width(index)) - (room / width(order.front())));
  }
  return backlogs;
}

}  // namespace zeroband
