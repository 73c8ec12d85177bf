#include "membership/rank_barrier.h"

#include <cmath>
#include <set>

#include "base/text.h"
#include "protocol/notes.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

// After SIGTERM an operation gets this long to end by itself.
constexpr Time kLastWait = 1s;
// A script that is still running after this long has chosen to go on, and its island returns.
constexpr Time kTimeToExit = 60s;
// A merge of heartbeats looks at every rank. So a larger island merges them in batches, which keeps
// the work for each heartbeat to this many ranks.
constexpr size_t kRanksPerHeartbeat = 8;
constexpr size_t kNamedStragglers = 8;

std::string describe(const Operation& operation) {
  if (operation.kind == OpKind::call) return operation.signature;
  if (operation.kind == OpKind::join) return "its first optimizer step";
  return "a round after " + std::to_string(operation.weight) + " steps";
}

Reason disagreement(const std::vector<Operation>& operations) {
  const std::string first = describe(operations.front());
  for (size_t rank = 1; rank < operations.size(); ++rank) {
    if (describe(operations[rank]) == first) continue;
    return {"the ranks of this island disagree: rank 0 is at " + first + ", but rank " +
            std::to_string(rank) + " at " + describe(operations[rank])};
  }
  return {};
}

// What is not merged here, such as the pace, is rank 0's.
Operation merge(const std::vector<Operation>& operations) {
  Operation merged = operations.front();
  std::vector<std::string_view> notes{operations.front().note};
  for (size_t rank = 1; rank < operations.size(); ++rank) {
    if (merged.kind == OpKind::call) merged.weight += operations[rank].weight;
    notes.emplace_back(operations[rank].note);
    merged.revises = merged.revises || operations[rank].revises;
    merged.in_lockstep = merged.in_lockstep || operations[rank].in_lockstep;
  }
  merged.note = merge_notes(notes);
  if (merged.revises) merged.weight = merged.steps = 0;  // The round will move nothing.
  return merged;
}

// A pipeline's loss is known only to its last stage, so each name is the first rank's that has it.
void add_numbers(std::vector<Number>& merged, const std::vector<Number>& numbers) {
  for (const Number& number : numbers) {
    if (merged.size() < kMaxNumbers &&
        std::ranges::count(merged, number.name, &Number::name) == 0) {
      merged.push_back(number);
    }
  }
}

}  // namespace

RankBarrier::RankBarrier(Election& election, const Profile& profile, Time now)
    : election_(election),
      island_(profile.id),
      heartbeat_timeout_(profile.heartbeat_timeout_ms),
      round_timeout_(profile.round_timeout_ms),
      ranks_(profile.addresses.size(), {.heard = now}),
      ticked_(now) {
  for (const Rank& rank : ranks_) {
    by_download_.add(rank.fetched.serial);
    by_checksum_.add(rank.checksum.state);
  }
}

void RankBarrier::RankCounts::remove(Id key) {
  if (--counts_.at(key) == 0) counts_.erase(key);
}

std::vector<Directive> RankBarrier::take_directives() {
  std::ranges::move(election_.take_directives(), std::back_inserter(directives_));
  return std::exchange(directives_, {});
}

void RankBarrier::on_message(Time now, uint32_t rank, RankMessage message) {
  Rank& from = ranks_.at(rank);
  from.heard = now;
  std::visit(Overloaded{
                 [&](Operation& operation) {
                   if (from.operations.empty()) with_operations_ += 1;
                   from.operations.push_back(std::move(operation));
                   if (with_operations_ == ranks_.size()) merge_operations(now);
                 },
                 [&](const Done& done) { on_done(now, from, done); },
                 [&](const Failed& failed) {
                   update(now, [&](IslandProtocol& island) { island.on_failed(failed.ballot); });
                 },
                 [&](const Fetched& fetched) {
                   by_download_.remove(std::exchange(from.fetched, fetched).serial);
                   by_download_.add(fetched.serial);
                   if (by_download_.at(fetched.serial) == ranks_.size()) {
                     merge_downloads(now, fetched.serial);
                   }
                 },
                 [&](const Checksum& checksum) {
                   by_checksum_.remove(std::exchange(from.checksum, checksum).state);
                   by_checksum_.add(checksum.state);
                   if (by_checksum_.at(checksum.state) == ranks_.size()) {
                     merge_checksums(checksum.state);
                   }
                 },
                 [&](const Landing& landing) { directives_.emplace_back(landing); },
                 [&](Terminating /*news*/) {
                   if (!terminated_at_) wait_.second = now;
                   terminated_at_ = now;
                 },
                 [&](Heartbeat& heartbeat) { on_heartbeat(now, from, std::move(heartbeat)); },
             },
             message);
}

void RankBarrier::on_done(Time now, Rank& from, const Done& done) {
  std::erase_if(from.done, [&](const Done& old) {
    const bool stale = old.ballot == done.ballot || !election_.island().is_running(old.ballot);
    if (stale) by_ballot_.remove(old.ballot);
    return stale;
  });
  from.done.push_back(done);
  by_ballot_.add(done.ballot);
  if (by_ballot_.at(done.ballot) == ranks_.size()) merge_votes(now, done.ballot);
}

void RankBarrier::on_heartbeat(Time now, Rank& from, Heartbeat heartbeat) {
  if (heartbeat.held_up) links_excused_until_ = now + heartbeat_timeout_;
  from.heartbeat = std::move(heartbeat);
  unmerged_heartbeats_ += 1;
  if (unmerged_heartbeats_ * kRanksPerHeartbeat >= ranks_.size()) merge_heartbeats(now);
}

void RankBarrier::update(Time now, const std::function<void(IslandProtocol&)>& change) {
  merge_heartbeats(now);
  election_.update(now, change);
}

void RankBarrier::on_exit(Time now, uint32_t rank) {
  election_.update(now, [&](IslandProtocol& island) {
    island.halt({"rank " + std::to_string(rank) + " of this island has exited"});
  });
}

void RankBarrier::merge_operations(Time now) {
  std::vector<Operation> operations;
  for (Rank& rank : ranks_) {
    operations.push_back(std::move(rank.operations.front()));
    rank.operations.pop_front();
    if (rank.operations.empty()) with_operations_ -= 1;
  }
  syncs_ = operations.front().syncs ? syncs_ + 1 : 0;
  if (operations.front().kind == OpKind::round) round_since_ = now;
  if (operations.front().kind == OpKind::join) round_since_.reset();
  update(now, [&](IslandProtocol& island) {
    const Reason error = disagreement(operations);
    error ? island.submit_failure(error) : island.submit(merge(operations));
  });
}

void RankBarrier::merge_votes(Time now, Id ballot) {
  Vote vote{.ballot = ballot};
  double squares = 0;
  Id imbalance = 0;
  for (const Rank& rank : ranks_) {
    const auto done = std::ranges::find(rank.done, ballot, &Done::ballot);
    vote.digest += done->digest;
    vote.finite = vote.finite && done->finite;
    vote.damaged = vote.damaged || done->altered;
    squares += done->squares;
    vote.sums += done->sums;
    imbalance += done->imbalance;
  }
  if (imbalance != 0) {  // The digest may be that of the sound replicas, or of the others.
    vote.damaged = true;
    vote.digest = 0;
  }
  vote.norm = vote.finite ? std::sqrt(squares) : 0;
  vote.age_ms = static_cast<uint32_t>((now - round_since_.value_or(now)).count());
  update(now, [&](IslandProtocol& island) { island.on_done(vote); });
}

void RankBarrier::merge_downloads(Time now, uint64_t serial) {
  Fetched all{.complete = true};
  for (const Rank& rank : ranks_) {
    all.remote = all.remote || rank.fetched.remote;
    all.lagging = all.lagging || rank.fetched.lagging;
    all.complete = all.complete && rank.fetched.complete;
  }
  // Once all has reached the island, the run may as well wait until its ranks have passed it on.
  const bool kept_up = all.complete || (all.remote && !all.lagging);
  update(now, [&](IslandProtocol& island) { island.on_fetched(serial, kept_up, all.complete); });
}

void RankBarrier::merge_checksums(Id state) {
  Checksum total{state};
  for (const Rank& rank : ranks_) total.sum += rank.checksum.sum;
  directives_.emplace_back(total);
}

void RankBarrier::merge_heartbeats(Time now) {
  if (std::exchange(unmerged_heartbeats_, 0) == 0) return;
  LinkHealth health{.settled = true, .accepts = ranks_.front().heartbeat.links.accepts};
  Metrics metrics = ranks_.front().heartbeat.metrics;
  metrics.bytes_sent = metrics.bytes_received = metrics.bytes_fetched = 0;
  metrics.bytes_per_second = 0;
  std::set<Id> unreachable;
  std::set<Id> backlogged;
  std::set<Id> hung_up;
  std::map<Id, Route> routes;
  std::map<Id, Speed> speeds;
  for (const Rank& rank : ranks_) {
    const auto& [links, measured, held_up] = rank.heartbeat;
    unreachable.insert(links.unreachable.begin(), links.unreachable.end());
    backlogged.insert(links.backlogged.begin(), links.backlogged.end());
    hung_up.insert(links.hung_up.begin(), links.hung_up.end());
    for (const Route& route : links.routes) routes.emplace(route.island, route);
    metrics.bytes_received += measured.bytes_received;
    metrics.bytes_fetched += measured.bytes_fetched;
    health.settled = health.settled && links.settled;
    metrics.bytes_sent += measured.bytes_sent;
    metrics.bytes_per_second += measured.bytes_per_second;
    add_numbers(metrics.numbers, measured.numbers);
    for (const Speed& speed : measured.speeds) speeds[speed.island] += speed;
  }
  metrics.speeds = first_speeds(speeds);
  health.unreachable.assign(unreachable.begin(), unreachable.end());
  health.backlogged.assign(backlogged.begin(), backlogged.end());
  health.hung_up.assign(hung_up.begin(), hung_up.end());
  for (const auto& [island, route] : routes) health.routes.push_back(route);
  election_.update(now, [&](IslandProtocol& island) {
    island.on_links(std::move(health));
    island.on_metrics(std::move(metrics));
  });
}

std::string RankBarrier::faulty_rank(Time now) const {
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (now - ranks_[index].heard > heartbeat_timeout_) {
      return "rank " + std::to_string(index) + " of this island, which is silent";
    }
  }
  for (size_t index = 0; index < ranks_.size() && now >= links_excused_until_; ++index) {
    const auto& unreachable = ranks_[index].heartbeat.links.unreachable;
    if (std::ranges::find(unreachable, island_) != unreachable.end()) {
      return "rank " + std::to_string(index) + " of this island to reach its other ranks";
    }
  }
  return "";
}

std::string RankBarrier::stragglers() const {
  // A rank may be waiting for the pending operation before it sends the next.
  if (election_.island().has_operation() || with_operations_ == 0) return "";
  std::vector<std::string> late;
  const Operation* reached = nullptr;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (!ranks_[index].operations.empty()) {
      reached = &ranks_[index].operations.front();
    } else if (late.size() < kNamedStragglers) {
      late.push_back(std::to_string(index));
    }
  }
  const size_t unnamed = ranks_.size() - with_operations_ - late.size();
  if (unnamed > 0) late.push_back(std::to_string(unnamed) + " more");
  if (reached == nullptr) return "";
  return "rank " + list_of(late) + " of this island to reach " + describe(*reached);
}

void RankBarrier::heed_sigterm(Time now) {
  if (!terminated_at_) return;
  const IslandProtocol& own = election_.island();
  const bool over = now - *terminated_at_ > kTimeToExit;
  // The rounds of a sync() that waits for a slower island are one wait.
  if (syncs_ <= 1 && (!own.has_operation() || wait_.first != own.operations_taken())) {
    wait_ = {own.operations_taken(), now};
  }
  const bool withdraws = !over && (withdrawn_ || now - wait_.second >= kLastWait);
  if (over) terminated_at_.reset();
  if (std::exchange(withdrawn_, withdraws) == withdraws) return;
  if (withdraws) election_.withdraw(now);
  election_.update(now, [&](IslandProtocol& island) { island.set_withdrawn(withdraws); });
}

void RankBarrier::tick(Time now) {
  if (now - std::exchange(ticked_, now) > heartbeat_timeout_ / 2) {  // This process was stopped.
    for (Rank& rank : ranks_) rank.heard = now;
    stuck_since_.reset();
  }
  merge_heartbeats(now);
  const std::string fault = faulty_rank(now);
  heed_sigterm(now);
  election_.set_present(now, fault.empty() && !withdrawn_);
  const std::string stuck_on = fault.empty() ? stragglers() : fault;
  if (stuck_on != std::exchange(stuck_on_, stuck_on)) {
    directives_.emplace_back(Notice{.waiting = stuck_on, .within_island = true});
    stuck_since_.reset();
  }
  if (!stuck_on.empty() && !stuck_since_) stuck_since_ = now;
  if (stuck_since_ && now - *stuck_since_ > round_timeout_ + heartbeat_timeout_) {
    election_.update(now, [&](IslandProtocol& island) { island.halt(gave_up_on({stuck_on})); });
  }
}

}  // namespace zeroband
