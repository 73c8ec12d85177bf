#include "membership/address_book.h"

#include "protocol/route.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxAddresses = 1024;
constexpr Time kEagerProbePeriod = 100ms;
constexpr Time kProbePeriod = 1s;
constexpr Time kDeadProbePeriod = 5s;
constexpr Time kForgetDeadAfter = 10min;

}  // namespace

AddressBook::AddressBook(std::string own_address, const std::vector<std::string>& seeds)
    : own_address_(std::move(own_address)) {
  for (const std::string& seed : seeds) entries_[seed].seed = true;
}

void AddressBook::learn(Time now, const std::string& address, bool urgent) {
  if (address.empty() || address == own_address_) return;
  if (entries_.size() >= kMaxAddresses && !entries_.contains(address)) {
    entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& each) {
      return std::tuple(each.second.seed, each.second.connection != 0, each.second.learned);
    }));
  }
  Entry& entry = entries_[address];
  entry.learned = now;
  entry.dead_since.reset();
  entry.urgent = entry.urgent || urgent;
}

void AddressBook::forget_long_dead(Time now) {
  std::erase_if(entries_, [&](const auto& each) {
    const Entry& entry = each.second;
    return !entry.seed && entry.connection == 0 && entry.dead_since &&
           now - *entry.dead_since > kForgetDeadAfter;
  });
}

void AddressBook::restart() {
  std::erase_if(entries_, [](const auto& each) {
    return is_relayed(each.first) && each.second.connection == 0;
  });
  for (auto& [address, entry] : entries_) {
    entry.probed = kNever;
    entry.follower_since.reset();
    entry.rival_since.reset();
  }
}

std::vector<std::string> AddressBook::take_due(Time now, bool eager) {
  std::vector<std::string> due;
  for (auto& [address, entry] : entries_) {
    Time period = eager || entry.urgent ? kEagerProbePeriod : kProbePeriod;
    if (entry.dead_since && !entry.seed) period = kDeadProbePeriod;
    if (entry.connection != 0 || now - entry.probed < period) continue;
    entry.probed = now;
    entry.urgent = false;
    due.push_back(address);
  }
  return due;
}

void AddressBook::begin_probe(const std::string& address, ConnectionId connection) {
  entries_[address].connection = connection;
}

std::optional<std::string> AddressBook::end_probe(ConnectionId connection) {
  for (auto& [address, entry] : entries_) {
    if (entry.connection != connection) continue;
    entry.connection = 0;
    return address;
  }
  return std::nullopt;
}

std::vector<AddressBook::OpenProbe> AddressBook::end_probes_begun_before(Time deadline) {
  std::vector<OpenProbe> ended;
  for (auto& [address, entry] : entries_) {
    if (entry.connection != 0 && entry.probed < deadline) {
      ended.push_back({address, std::exchange(entry.connection, 0)});
    }
  }
  return ended;
}

std::optional<Time> AddressBook::on_answer(const std::string& address) {
  Entry& entry = entries_[address];
  entry.dead_since.reset();
  entry.rejected = false;
  return std::exchange(entry.rival_since, std::nullopt);
}

void AddressBook::note_rival(const std::string& address, Time since) {
  entries_[address].rival_since = since;
}

Time AddressBook::note_follower(Time now, const std::string& address) {
  std::optional<Time>& since = entries_[address].follower_since;
  return since.emplace(since.value_or(now));
}

void AddressBook::on_no_answer(Time now, const std::string& address, ConnectionError error) {
  if (is_relayed(address)) {  // The relay's own answers bring it back.
    entries_.erase(address);
    return;
  }
  Entry& entry = entries_[address];
  entry.rival_since.reset();
  entry.follower_since.reset();
  entry.rejected = error == ConnectionError::rejected;
  if (error != ConnectionError::unreachable) entry.dead_since = entry.dead_since.value_or(now);
}

size_t AddressBook::rejected_seeds() const {
  return std::ranges::count_if(
      entries_, [](const auto& each) { return each.second.seed && each.second.rejected; });
}

bool AddressBook::is_seed(const std::string& address) const {
  const auto found = entries_.find(address);
  return found != entries_.end() && found->second.seed;
}

bool AddressBook::may_be_alive(const std::string& address) const {
  const auto found = entries_.find(address);
  return found != entries_.end() && !found->second.dead_since;
}

std::vector<std::string> AddressBook::worth_sharing() const {
  std::vector<std::string> addresses;
  for (const auto& [address, entry] : entries_) {
    if (entry.seed || (!entry.dead_since && !is_relayed(address))) addresses.push_back(address);
  }
  return addresses;
}

}  // namespace zeroband
