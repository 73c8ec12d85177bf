// What a user tells a run to do.
//
// The coordinator takes an order, and every view and hello repeats the latest of each subject. So
// orders outlive a coordinator, and the two sides of a split end with the same ones.
#pragma once

#include <algorithm>
#include <tuple>

#include "kernels/digest.h"
#include "protocol/plan.h"

namespace zeroband {

// An order to `serve` an export is only for the coordinator that takes it, and is not kept.
BOOST_DEFINE_ENUM_CLASS(OrderKind, other, evict, set, stop, serve)
// A stop that is `completed` has had its export, and ends the scripts.
BOOST_DEFINE_ENUM_CLASS(Standing, in_force, withdrawn, completed)

struct Order {
  OrderKind kind = OrderKind::other;
  Id id = 0;  // Drawn by the command, which may send it many times.
  std::string by;
  std::string island;  // With the kind, the subject.
  Standing standing = Standing::in_force;
  Amendment amendment;
  Id follows = 0;  // The amendment to which this one's changes were added.

  // From the coordinator.
  uint64_t number = 0;  // Rises with each order of one subject.
  Id scope = 0;         // The history that an amendment is for, or the epoch of a stop.
  bool operator==(const Order&) const = default;
};
ZEROBAND_RECORD(Order, kind, id, by, island, standing, amendment, follows, number, scope)

using Orders = std::vector<Order>;

constexpr size_t kMaxOrders = 1024;

inline const Order* latest_order(const Orders& orders, OrderKind kind,
                                 const std::string& island = "") {
  const auto found = std::ranges::find_if(
      orders, [&](const Order& each) { return each.kind == kind && each.island == island; });
  return found == orders.end() ? nullptr : &*found;
}

// True if it is news.
inline bool merge_order(Orders& orders, const Order& order) {
  const auto rank = [](const Order& each) { return std::tie(each.number, each.standing, each.id); };
  const Order* known = latest_order(orders, order.kind, order.island);
  if (known == nullptr ? orders.size() >= kMaxOrders : rank(order) <= rank(*known)) return false;
  if (known != nullptr) orders.erase(orders.begin() + (known - orders.data()));
  orders.push_back(order);
  return true;
}

inline Id digest_of(const Orders& orders) {
  Id sum = 0;
  for (const Order& each : orders) sum += mix(mix(1, each.id), each.number);
  return sum;
}

}  // namespace zeroband
