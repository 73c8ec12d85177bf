// The coordinator's side of the user's orders (protocol/orders.h): which it takes, and what each
// does to the run.
//
// A stop has three parts. The commit after the order marks the state, the islands hold rounds until
// all have the same weights, and then they stand still while the command exports the model. The
// command completes the stop, or withdraws it. It also repeats its order meanwhile, so that a run
// whose command has died goes back to training.
#pragma once

#include "membership/roster.h"

namespace zeroband {

// Returns why the order is refused; empty if it is taken, or has been before.
// `known_name`: the order's island has been in the run.
std::string take_order(Roster& roster, Order order, const CoordinatorInfo& self, bool known_name,
                       Time now);
// From a hello.
void learn_orders(Roster& roster, const Orders& orders, Time now);
// Ends what a command has stopped asking for. True if there was any such thing.
bool expire_orders(Roster& roster, Time now);

// Why the island is kept out; empty if it is not.
Reason eviction_of(const Roster& roster, const IslandRecord& island);
[[nodiscard]] bool orders_are_known(const Roster& roster);

// At the commit of a round that is no revision, before its successor is planned.
void carry_out_orders(Roster& roster, const Policy& policy, Outcome& outcome);

}  // namespace zeroband
