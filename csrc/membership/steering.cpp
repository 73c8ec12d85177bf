#include "membership/steering.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

// A command repeats its order every second.
constexpr Time kShortestLease = 5s;
constexpr int kHeartbeatTimeoutsPerLease = 3;
constexpr size_t kNamedIslands = 16;

Time lease_of(const Roster& roster) {
  Time lease = kShortestLease;
  for (const IslandRecord& island : roster.islands) {
    lease = std::max(lease, kHeartbeatTimeoutsPerLease * island.heartbeat_timeout());
  }
  return lease;
}

// The stop that the run is to carry out; null if there is none.
const Order* live_stop(const Roster& roster) {
  const Order* stop = latest_order(roster.orders, OrderKind::stop);
  const bool live =
      stop != nullptr && stop->standing == Standing::in_force && stop->scope == roster.state.epoch;
  return live ? stop : nullptr;
}

std::string describe(const std::vector<Setting>& settings) {
  std::string text;
  for (const auto& [name, value] : settings) {
    text.append(text.empty() ? "" : " ").append(name).append("=").append(value);
  }
  return text;
}

Event event_of(const Order& order) {
  const auto event = [&](EventKind kind, const std::string& deed) {
    return Event{kind, Severity::info, order.by + " " + deed, order.by};
  };
  const bool withdrawn = order.standing == Standing::withdrawn;
  switch (order.kind) {
    case OrderKind::evict:
      return withdrawn ? event(EventKind::readmitted, "has let " + order.island + " in again")
                       : event(EventKind::evicted, "has evicted " + order.island);
    case OrderKind::set:
      return event(EventKind::settings_changed, "has set " + describe(order.amendment.settings));
    case OrderKind::serve:
      return event(EventKind::exporting, "is exporting the model from " + order.island);
    default:
      if (withdrawn) return event(EventKind::stop, "has not completed the stop: training goes on");
      return event(EventKind::stop, order.standing == Standing::completed
                                        ? "has the model, and has stopped the run"
                                        : "is stopping the run");
  }
}

void record(Roster& roster, Order order) {
  const Order* before = latest_order(roster.orders, order.kind, order.island);
  order.number = before == nullptr ? 1 : before->number + 1;
  roster.events.push_back(event_of(order));
  merge_order(roster.orders, order);
}

IslandRecord* island_named(Roster& roster, const std::string& name) {
  const auto found = std::ranges::find(roster.islands, name, &IslandRecord::name);
  return found == roster.islands.end() ? nullptr : &*found;
}

std::string no_such_island(Roster& roster, const std::string& name) {
  Islands present = roster.all();
  const bool many = present.size() > kNamedIslands;
  return "the run has no island " + name +
         (many || present.empty() ? "" : "; it has " + names_of(present));
}

std::string harm_of_evicting(const Roster& roster, const IslandRecord& island,
                             const CoordinatorInfo& self) {
  const auto another = [&](auto is_such) {
    return roster.any([&](const IslandRecord& each) {
      return &each != &island && !eviction_of(roster, each) && is_such(each);
    });
  };
  const auto holds = [&](const IslandRecord& each) { return each.active() && roster.holds(each); };
  if (roster.state.id != 0 && roster.holds(island) && !another(holds)) {
    return island.name() + " is the only island that has the run's latest model, which would be " +
           "lost. Wait until another is training, or use `zeroband stop`";
  }
  // Nobody has dialled an island that has no links yet.
  const auto can_be_dialled = [](const IslandRecord& each) {
    return each.report().accepts ||
           (each.view.role == Role::idle && !each.profile.addresses.front().empty());
  };
  if (island.profile.id == self.id && !another(can_be_dialled)) {
    return island.name() + " is the only island that accepts connections, so the run would be " +
           "out of everyone's reach. Add an island that accepts them first";
  }
  return "";
}

std::string take_eviction(Roster& roster, const Order& order, const CoordinatorInfo& self,
                          bool known_name) {
  const Order* before = latest_order(roster.orders, OrderKind::evict, order.island);
  const bool is_out = before != nullptr && before->standing == Standing::in_force;
  if (order.standing != Standing::in_force) {
    if (!is_out) return order.island + " has not been evicted";
  } else if (const IslandRecord* island = island_named(roster, order.island)) {
    if (std::string harm = harm_of_evicting(roster, *island, self); !harm.empty()) return harm;
    if (island->profile.id == self.id) roster.own_eviction = order.id;
  } else if (before == nullptr && !known_name) {
    return no_such_island(roster, order.island);
  }
  // Two places are left for the other kinds.
  if (before == nullptr && roster.orders.size() + 2 >= kMaxOrders) {
    return "the run remembers at most " + std::to_string(kMaxOrders - 2) + " evicted names";
  }
  record(roster, order);
  return "";
}

std::string flaw_in(const Policy& policy, const Offer& offer) {
  const Policy& own = offer.policy;
  const bool has_period = policy.period_steps != 0 || policy.period_seconds > 0;
  if (policy.fragments == 0 || policy.fragments > kMaxFragments || !has_period ||
      policy.tuned != own.tuned) {
    return "the new settings are malformed";
  }
  const size_t tensors = offer.model.parameters.size();
  const bool leaves_one_empty =
      policy.fragments > tensors && (!own.tuned || policy.given.fragments);
  // With a fragment for each tensor both ways, islands could not tell the two cuts apart.
  const bool looks_the_same =
      policy.fragments != own.fragments && std::min(policy.fragments, own.fragments) >= tensors;
  if (leaves_one_empty || looks_the_same) {
    return "ZEROBAND_FRAGMENTS cannot change in that way: only " + std::to_string(tensors) +
           " parameters are trained";
  }
  return "";
}

std::string take_amendment(Roster& roster, Order order) {
  const Order* before = roster.amending();
  if (order.follows != (before == nullptr ? 0 : before->id)) {
    return "another `zeroband set` has just changed the settings; look at them, and try again";
  }
  if (live_stop(roster) != nullptr) return "the run is being stopped";
  if (roster.state.end != 0) return "the run has ended";
  if (std::string flaw = flaw_in(order.amendment.policy, *roster.offer()); !flaw.empty()) {
    return flaw;
  }
  order.scope = roster.state.history;
  record(roster, std::move(order));
  return "";
}

std::string take_stop(Roster& roster, Order order, Time now) {
  const Order* before = latest_order(roster.orders, OrderKind::stop);
  const bool is_known = before != nullptr && before->id == order.id;
  if (is_known && before->standing == order.standing) return "";
  if (is_known && before->standing == Standing::withdrawn) {
    return "the run heard nothing from this command for too long, and has gone back to training";
  }
  if (is_known && before->standing == Standing::completed) return "";
  if (!is_known && order.standing != Standing::in_force) return "the run knows of no such stop";
  if (const Order* other = live_stop(roster); other != nullptr && !is_known) {
    return other->by + " is stopping the run already";
  }
  order.scope = is_known ? before->scope : roster.state.epoch;
  roster.stop_until = now + lease_of(roster);
  record(roster, std::move(order));
  return "";
}

std::string take_export(Roster& roster, const Order& order, Time now) {
  IslandRecord* island = island_named(roster, order.island);
  if (island == nullptr) return no_such_island(roster, order.island);
  if (std::exchange(island->export_order, order.id) != order.id) {
    roster.events.push_back(event_of(order));
  }
  island->view.exports = order.standing == Standing::in_force;
  island->exports_until = now + kShortestLease;
  return "";
}

}  // namespace

std::string take_order(Roster& roster, Order order, const CoordinatorInfo& self, bool known_name,
                       Time now) {
  const Order* before = latest_order(roster.orders, order.kind, order.island);
  const bool is_known = before != nullptr && before->id == order.id;
  if (order.kind == OrderKind::serve) return take_export(roster, order, now);
  if (order.kind == OrderKind::evict) {
    return is_known ? "" : take_eviction(roster, order, self, known_name);
  }
  if (order.kind == OrderKind::other || !order.island.empty()) {
    return "this coordinator does not know that order; upgrade zeroband-ext where it runs";
  }
  if (!is_known && roster.offer() == nullptr) return "the run has not begun to train";
  if (order.kind == OrderKind::set) return is_known ? "" : take_amendment(roster, std::move(order));
  if (is_known) roster.stop_until = now + lease_of(roster);
  return take_stop(roster, std::move(order), now);
}

void learn_orders(Roster& roster, const Orders& orders, Time now) {
  for (const Order& order : orders) {
    if (!merge_order(roster.orders, order)) continue;
    if (order.kind == OrderKind::stop) roster.stop_until = now + lease_of(roster);
    if (order.standing != Standing::in_force) continue;
    Event& event = roster.events.emplace_back(event_of(order));
    event.text = "still in force: " + event.text;
  }
}

bool expire_orders(Roster& roster, Time now) {
  bool expired = false;
  for (IslandRecord& island : roster.islands) {
    if (island.exports_until < now && std::exchange(island.view.exports, false)) expired = true;
  }
  const Order* stop = latest_order(roster.orders, OrderKind::stop);
  if (stop == nullptr || stop->standing != Standing::in_force || now <= roster.stop_until) {
    return expired;
  }
  Order withdrawn = *stop;
  withdrawn.standing = Standing::withdrawn;
  record(roster, std::move(withdrawn));
  return true;
}

Reason eviction_of(const Roster& roster, const IslandRecord& island) {
  const Order* order = latest_order(roster.orders, OrderKind::evict, island.name());
  if (order == nullptr || order->standing != Standing::in_force) return {};
  // The coordinator goes with its own island, so another must have the order first.
  const auto has_it = [&, digest = digest_of(roster.orders)](const IslandRecord& other) {
    return &other != &island && other.report().orders == digest;
  };
  if (order->id == roster.own_eviction && !roster.any(has_it)) return {};
  return {order->by + " has evicted this name; `zeroband evict --undo` lets it in again",
          Cause::evicted};
}

bool orders_are_known(const Roster& roster) {
  const Id digest = digest_of(roster.orders);
  return !roster.any([&](const IslandRecord& island) { return island.report().orders != digest; });
}

void carry_out_orders(Roster& roster, const Policy& policy, Outcome& outcome) {
  StateVersion& state = outcome.state;
  if (const Order* order = roster.amending(); order != nullptr && order->id != state.amendment.id) {
    state.amendment = order->amendment;
    state.amendment.id = order->id;
    state.amendment.by = order->by;
    state.tuning.outdated = policy.tuned;
  }
  const Order* stop = live_stop(roster);
  if (stop == nullptr || state.end != 0) {
    state.stop = state.stop_rounds = 0;
  } else if (std::exchange(state.stop, stop->id) != stop->id) {
    // Islands that average their gradients are equal after every step.
    const bool equal = roster.participants().front()->pauses_run();
    state.stop_rounds = policy.tuned ? 1 : policy.fragments;
    if (equal) state.stop_rounds = 0;
  } else if (state.stop_rounds > 0 && (!policy.tuned || outcome.complete)) {
    state.stop_rounds -= 1;
  }
}

}  // namespace zeroband
