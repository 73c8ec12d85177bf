#include "membership/view_publisher.h"

#include <ranges>

namespace zeroband {
namespace {

// All that shapes the bytes of an operation: if any of it changes, the attempt does.
auto shape_of(const View& view) {
  std::vector<std::tuple<Id, int32_t, Id, double, double>> participants;
  for (const IslandView& island : view.islands) {
    if (island.taking_part) {
      participants.emplace_back(island.id, island.index, island.layout, island.share, island.scale);
    }
  }
  return std::tuple(participants, view.layout_ids, view.state.id, view.state.plan);
}

// The final model's state is remembered until a state that is not final outranks it.
StateVersion ended_after(const StateVersion& ended, const StateVersion& state) {
  if (state.end != 0) return state;
  return outranks(state, ended) ? StateVersion() : ended;
}

}  // namespace

bool ViewPublisher::publish(Roster& roster, const CoordinatorInfo& coordinator, Outbox& outbox) {
  choose_layouts(roster);
  View next = describe(roster, coordinator);
  number(next, roster);
  roster.redo = false;
  next.events = std::exchange(roster.events, {});
  const auto contents = [](const View& view) {
    return std::tie(view.attempt, view.turn, view.protocol, view.started, view.state, view.islands,
                    view.orders);
  };
  const bool changed = !next.events.empty() || contents(next) != contents(view_);
  view_ = std::move(next);
  for (IslandRecord& island : roster.islands) {
    if (changed || !island.has_view) send(island, outbox);
  }
  return changed;
}

// Other layouts would cut other chunks, and start every download again. So the layout of an island
// that has gone stays for as long as a download needs it.
void ViewPublisher::choose_layouts(Roster& roster) {
  std::map<Id, const Layout*> needed;
  for (IslandRecord& island : roster.islands) {
    if (!island.report().operation) island.download_layouts.reset();
    if (island.view.layout == 0) continue;
    needed.emplace(island.layout, &island.offer->layout);
    if (!island.download_layouts) continue;
    for (const auto& [id, layout] : *island.download_layouts) needed.emplace(id, &layout);
  }
  if (!std::ranges::equal(std::views::keys(needed), std::views::keys(*layouts_))) {
    Layouts layouts;
    for (const auto& [id, layout] : needed) layouts.emplace(id, *layout);
    layouts_ = std::make_shared<Layouts>(std::move(layouts));
  }
  for (IslandRecord& island : roster.islands) {
    if (island.view.behind && island.report().operation) island.download_layouts = layouts_;
  }
}

View ViewPublisher::describe(const Roster& roster, const CoordinatorInfo& coordinator) const {
  View next{.coordinator = coordinator,
            .protocol = roster.protocol(),
            .started = roster.started,
            .salt = view_.salt,
            .state = roster.state,
            .next_index = roster.next_index,
            .ended = ended_after(view_.ended, roster.state),
            .orders = roster.orders};
  for (const IslandRecord& island : roster.islands) next.islands.push_back(island.view);
  for (const auto& [id, layout] : *layouts_) next.layout_ids.push_back(id);
  std::ranges::sort(next.islands, {}, [](const IslandView& island) {
    return std::tuple(island.role != Role::active, island.seniority, std::string_view(island.name));
  });
  return next;
}

// A failed operation gets a new attempt. A failed concurrent call gets only a new turn, so that the
// round beside it goes on.
void ViewPublisher::number(View& next, const Roster& roster) const {
  uint64_t highest_attempt = view_.attempt;
  bool failed = false;
  bool call_failed = false;
  for (const IslandRecord& island : roster.islands) {
    const Report& report = island.report();
    highest_attempt = std::max(highest_attempt, report.attempt);
    if (!island.view.taking_part) continue;
    failed = failed || report.failed == view_.ballot();
    call_failed = call_failed || (report.call && report.call->failed == view_.concurrent_ballot());
  }
  if (roster.redo || failed || view_.attempt == 0 || shape_of(next) != shape_of(view_)) {
    next.attempt = highest_attempt + 1;
    return;
  }
  next.attempt = view_.attempt;
  next.sequence = view_.sequence;
  next.turn = view_.turn + (call_failed ? 1 : 0);
}

void ViewPublisher::send(IslandRecord& island, Outbox& outbox) const {
  View copy = view_;
  copy.serial = outbox.next_serial();
  if (island.layouts_sent != view_.layout_ids) {
    for (const auto& [id, layout] : *layouts_) copy.layouts.push_back(layout);
    island.layouts_sent = view_.layout_ids;
  }
  island.on_view_sent(view_.state);
  outbox.send(island.connection, std::move(copy));
}

}  // namespace zeroband
