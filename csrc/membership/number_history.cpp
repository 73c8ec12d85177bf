#include "membership/number_history.h"

namespace zeroband {
namespace {

constexpr size_t kMaxSeries = 256;
constexpr size_t kMaxPoints = 128;

// `part` of the way from one to the other.
Point between(const Point& from, const Point& to, double part) {
  return {(from.step * (1 - part)) + (to.step * part),
          (from.value * (1 - part)) + (to.value * part)};
}

}  // namespace

void NumberHistory::Kept::add(Point sample) {
  if (in_last_point == samples_per_point || points.empty()) {
    if (points.size() == kMaxPoints) {
      for (size_t i = 0; i < kMaxPoints / 2; ++i) {
        points[i] = between(points[2 * i], points[(2 * i) + 1], 0.5);
      }
      points.resize(kMaxPoints / 2);
      samples_per_point *= 2;
    }
    points.push_back(sample);
    in_last_point = 1;
    return;
  }
  points.back() = between(points.back(), sample, 1 / static_cast<double>(++in_last_point));
}

void NumberHistory::add(Time time, const std::string& island, const std::vector<Number>& before,
                        const std::vector<Number>& now) {
  for (const Number& number : now) {
    if (!number.value || std::ranges::count(before, number) != 0) continue;
    Kept& kept = series_[{island, number.name}];
    kept.add({static_cast<double>(number.step), *number.value});
    kept.updated = time;
    if (series_.size() > kMaxSeries) {
      series_.erase(std::ranges::min_element(series_, {},
                                             [](const auto& each) { return each.second.updated; }));
    }
  }
}

std::vector<Series> NumberHistory::all() const {
  std::vector<Series> found;
  found.reserve(series_.size());
  for (const auto& [key, kept] : series_) found.push_back({key.first, key.second, kept.points});
  return found;
}

}  // namespace zeroband
