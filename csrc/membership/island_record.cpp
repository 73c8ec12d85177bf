#include "membership/island_record.h"

#include <utility>

#include "base/text.h"

namespace zeroband {

IslandRecord::IslandRecord(ConnectionId over, Profile introduced, bool was_active)
    : connection(over),
      profile(std::move(introduced)),
      view{.id = profile.id, .name = profile.name, .addresses = profile.addresses},
      phase_(was_active ? Phase::returning : Phase::connected) {}

void IslandRecord::set_offer(Offer offered, uint64_t serial) {
  model = identify(offered.model);
  layout = identify(offered.model, offered.layout);
  view.traits = offered.traits;
  offer = std::move(offered);
  offered_at = serial;
  download_layouts.reset();
}

void IslandRecord::set_report(Report report) {
  // The report may be older than the latest view.
  if (!report.is_trained() && report.heard.work < report_.heard.work) report.heard = report_.heard;
  report_ = std::move(report);
  // A state is always of the model that was offered, whatever the report says.
  report_.state.model = model;
  if (!offer) report_.state = {};
  view.accepts = report_.accepts;
}

void IslandRecord::note_times(Time now, const Report& report) {
  constexpr size_t kRoundTrips = 16;
  // The island's round timeout runs from the report that first has its round or call.
  if (report.operation && !pending(report.operation->kind)) operation_since = now;
  if (report.vote && report.vote != report_.vote) voted_at = now;
  if (report.operation && report.operation->pace > 0) pace = report.operation->pace;
  if (!timed_ping || report.seen < timed_ping->first) return;
  round_trips.push_back(now - std::exchange(timed_ping, std::nullopt)->second);
  if (round_trips.size() > kRoundTrips) round_trips.pop_front();
}

void IslandRecord::apply(const PhaseEvent& event) {
  phase_ = next_phase(phase_, event);
  view.role = role_of(phase_);
}

void IslandRecord::on_view_sent(const StateVersion& state) {
  has_view = true;
  report_.hear_of(state);
}

void IslandRecord::on_outcome_sent(const Outcome& outcome) {
  if (pending(OpKind::round) && !outcome.model) {
    report_.state = outcome.state;
    progress.stepping_since.reset();
    trails = false;
  }
  download_layouts.reset();
  report_.adopted = false;
  report_.operation.reset();
  report_.vote.reset();
  report_.call.reset();
  must_see_ = outcome.serial;
  apply(OperationEnded{});
}

void IslandRecord::on_concurrent_outcome_sent(const Outcome& outcome) {
  report_.call.reset();
  must_see_ = outcome.serial;
}

void IslandRecord::on_discard_sent(const Discard& discard) {
  report_.state.id = report_.fetched = 0;
  caught_up = false;
  must_see_ = discard.serial;
}

bool IslandRecord::cut_off_from(const IslandRecord& other) const {
  const auto blames = [](const IslandRecord& from, const IslandRecord& to) {
    const auto& unreachable = from.report_.unreachable;
    return std::ranges::find(unreachable, to.profile.id) != unreachable.end();
  };
  return blames(*this, other) && blames(other, *this);
}

std::string names_of(const Islands& islands) {
  std::vector<std::string> names;
  names.reserve(islands.size());
  for (const IslandRecord* island : islands) names.push_back(island->name());
  return list_of(names);
}

Islands unlinked_from(const IslandRecord& island, const Islands& others) {
  Islands found;
  if (island.report().unreachable.empty()) return found;
  std::ranges::copy_if(others, std::back_inserter(found),
                       [&](const IslandRecord* other) { return island.cut_off_from(*other); });
  return found;
}

}  // namespace zeroband
