#include "runtime/control_driver.h"

#include "protocol/json.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr Time kTimeToSpeak = 10s;
constexpr Time kPingGap = 200ms;
constexpr Time kTimeToClose = 2s;
// The election times out those that it knows. This only clears away the rest.
constexpr Time kLongestSilence = 1h;

// A round's note grows with the model, and every report repeats it until the round commits. That
// can fill a slow link, so a connection carries each note once, and then this in its place.
constexpr std::string_view kSameNote = "=";

// Null unless the message is a report with a note.
std::string* note_in(Message& message) {
  auto* report = std::get_if<Report>(&message);
  const bool has_note = report != nullptr && report->operation && !report->operation->note.empty();
  return has_note ? &report->operation->note : nullptr;
}

void abridge(Message& message, std::string& last_note) {
  std::string* note = note_in(message);
  if (note != nullptr && std::exchange(last_note, *note) == *note) *note = kSameNote;
}

void restore(Message& message, std::string& last_note) {
  std::string* note = note_in(message);
  if (note == nullptr) return;
  if (*note != kSameNote) last_note = *note;
  *note = last_note;
}

}  // namespace

ControlDriver::ControlDriver(Loop& loop, const Network& network, Election& election,
                             std::function<void()> after)
    : loop_(loop),
      network_(network),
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
        restore(*message, entry.note_heard);
        entry.spoke = entry.spoke || was_dialled(id) || std::holds_alternative<Hello>(*message);
        if (entry.spoke) entry.deadline = clock_now() + kLongestSilence;
        election_.on_message(clock_now(), id, std::move(*message));
        flush();
      },
      [this, id](ConnectionError error, const std::string& detail) { lose(id, error, detail); }};
}

void ControlDriver::accept(const Opened& opened) {
  if (opened.greeting.to_rank != 0 || Lifeline::is_meant_by(opened.greeting)) {
    const auto earlier = std::ranges::find_if(connections_, [&](const auto& entry) {
      return !was_dialled(entry.first) && opened.greeting.resumption_id() != 0 &&
             entry.second.connection.value().resumption_id() == opened.greeting.resumption_id();
    });
    if (earlier != connections_.end()) earlier->second.connection.value().accept(opened);
    return;
  }
  const auto silent = [](const auto& entry) {
    return !was_dialled(entry.first) && !entry.second.spoke;
  };
  if (std::cmp_greater_equal(std::ranges::count_if(connections_, silent), kMaxSilentPeers)) {
    connections_.erase(std::ranges::find_if(connections_, silent));
  }
  if (connections_.size() >= kMaxConnections) return;
  last_accepted_ += 2;
  Entry& entry = connections_[last_accepted_];
  entry.deadline = clock_now() + kTimeToSpeak;
  entry.connection.emplace(loop_, opened, handlers_for(last_accepted_));
}

void ControlDriver::flush() {
  for (Action& action : election_.take_actions()) {
    if (const auto* dial = std::get_if<Dial>(&action)) {
      Entry& entry = connections_[dial->connection];
      entry.deadline = clock_now() + kLongestSilence;
      entry.connection.emplace(loop_, network_, dial->address,
                               Greeting{.from_island = random_() | 1},
                               handlers_for(dial->connection));
      continue;
    }
    auto& [id, message] = std::get<Send>(action);
    const auto found = connections_.find(id);
    if (found == connections_.end() || found->second.closing) continue;
    if (message) {
      abridge(*message, found->second.note_sent);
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

// A model's description can take longer than the heartbeat timeout to cross a slow link. So part of
// a message counts as life, and its sender is pinged meanwhile.
void ControlDriver::note_life(ConnectionId id, Entry& entry) {
  MessageConnection& connection = entry.connection.value();
  if (entry.closing || std::exchange(entry.heard, connection.heard()) == connection.heard()) return;
  if (connection.in_mid_message()) {
    entry.deadline = std::max(entry.deadline, clock_now() + kTimeToSpeak);
    connection.keep_alive(kPingGap);
  }
  election_.on_heard(clock_now(), id);
}

void ControlDriver::tick() {
  std::vector<ConnectionId> overdue;
  for (auto& [id, entry] : connections_) {
    note_life(id, entry);
    if (was_dialled(id) && entry.spoke && !entry.closing) {
      entry.connection.value().hold_lifeline();
      // Some firewalls reset only the end that sends, and the dialler must know in time to resume.
      entry.connection.value().keep_alive(kPingGap);
    }
    if (clock_now() > entry.deadline) overdue.push_back(id);
  }
  for (const ConnectionId id : overdue) lose(id, ConnectionError::unreachable, "no answer");
  election_.tick(clock_now());
  flush();
}

}  // namespace zeroband
