#include "runtime/control_driver.h"

#include "protocol/json.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr Time kTimeToSpeak = 10s;
constexpr Time kTimeToClose = 2s;
// The election times out those that it knows. This only clears away the rest.
constexpr Time kLongestSilence = 1h;

}  // namespace

ControlDriver::ControlDriver(Loop& loop, const Security& security, Election& election,
                             std::function<void()> after)
    : loop_(loop),
      security_(security),
      election_(election),
      after_(std::move(after)),
      timer_(loop, 25ms, [this] { tick(); }) {}

MessageConnection::Handlers ControlDriver::handlers_for(ConnectionId id) {
  return {
      [this, id](std::string_view text) {
        Entry& entry = connections_.at(id);
        if (entry.closing) return;
        auto message = parse<Message>(text);
        if (!message) return;
        // Dialled connections have odd ids.
        entry.spoke = entry.spoke || id % 2 == 1 || std::holds_alternative<Hello>(*message);
        if (entry.spoke) entry.deadline = clock_now() + kLongestSilence;
        election_.on_message(clock_now(), id, std::move(*message));
        flush();
      },
      [this, id](ConnectionError error, const std::string& detail) { lose(id, error, detail); }};
}

void ControlDriver::accept(std::shared_ptr<Stream> stream) {
  const auto silent = [](const auto& entry) { return entry.first % 2 == 0 && !entry.second.spoke; };
  if (std::cmp_greater_equal(std::ranges::count_if(connections_, silent), kMaxSilentPeers)) {
    connections_.erase(std::ranges::find_if(connections_, silent));
  }
  if (connections_.size() >= kMaxConnections) return;
  last_accepted_ += 2;
  Entry& entry = connections_[last_accepted_];
  entry.deadline = clock_now() + kTimeToSpeak;
  entry.connection.emplace(loop_, std::move(stream), handlers_for(last_accepted_));
}

void ControlDriver::flush() {
  for (const Action& action : election_.take_actions()) {
    if (const auto* dial = std::get_if<Dial>(&action)) {
      Entry& entry = connections_[dial->connection];
      entry.deadline = clock_now() + kLongestSilence;
      entry.connection.emplace(loop_, security_, dial->address, Greeting(),
                               handlers_for(dial->connection));
      continue;
    }
    const auto& [id, message] = std::get<Send>(action);
    const auto found = connections_.find(id);
    if (found == connections_.end() || found->second.closing) continue;
    if (message) {
      found->second.connection.value().send(serialise(*message));
    } else {
      close(id);
    }
  }
  after_();
}

void ControlDriver::close(ConnectionId id) {
  Entry& entry = connections_.at(id);
  if (!entry.connection.value().connected()) {
    connections_.erase(id);
  } else if (!std::exchange(entry.closing, true)) {
    entry.deadline = clock_now() + kTimeToClose;
    entry.connection.value().finish();
  }
}

void ControlDriver::close_all() {
  for (auto next = connections_.begin(); next != connections_.end();) close((next++)->first);
}

bool ControlDriver::drained() const { return connections_.empty(); }

void ControlDriver::lose(ConnectionId id, ConnectionError error, const std::string& detail) {
  const auto entry = connections_.extract(id);
  if (entry.empty() || entry.mapped().closing) return;
  election_.on_lost(clock_now(), id, error, detail);
  flush();
}

void ControlDriver::tick() {
  std::vector<ConnectionId> overdue;
  for (const auto& [id, entry] : connections_) {
    if (clock_now() > entry.deadline) overdue.push_back(id);
  }
  for (const ConnectionId id : overdue) lose(id, ConnectionError::unreachable, "no answer");
  election_.tick(clock_now());
  flush();
}

}  // namespace zeroband
