// The coordinator's connections: who is seated, who is awaited, who has gone.
#include "membership/coordinator.h"

namespace zeroband {
namespace {

constexpr size_t kMaxIslands = 1024;
constexpr size_t kRemembered = 256;
constexpr int32_t kMaxIndex = 1 << 30;

bool plausible(const Report& report) {
  return report.index < kMaxIndex && report.next_index < kMaxIndex &&
         report.figures.bytes_per_second >= 0 && report.figures.bytes_per_second < 1e15;
}

std::string flaw_in(const Hello& hello) {
  if (hello.profile.id == 0 || hello.profile.addresses.empty() || !plausible(hello.report)) {
    return "its hello is malformed";
  }
  if (!hello.offer) return "";
  if (hello.offer->layout.ranks != hello.profile.addresses.size()) {
    return "its layout is for another number of ranks";
  }
  try {
    validate(hello.offer->model, hello.offer->layout);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

}  // namespace

Seat* Coordinator::find(ConnectionId connection) {
  const auto found = std::ranges::find(group_.seats, connection, &Seat::connection);
  return found == group_.seats.end() ? nullptr : &*found;
}

void Coordinator::on_hello(Time now, ConnectionId connection, Hello hello) {
  now_ = now;
  std::string flaw = flaw_in(hello);
  const Seat* known = find(connection);
  if (known != nullptr && known->profile.id != hello.profile.id) flaw = "it changed its identity";
  if (known == nullptr && group_.seats.size() + contenders_.size() >= kMaxIslands) {
    flaw = "a run has at most " + std::to_string(kMaxIslands) + " islands";
  }
  if (!flaw.empty()) {
    if (known != nullptr) unseat(*known, "");
    refuse(connection, hello.profile.name, flaw);
  } else {
    std::erase_if(contenders_, [&](const Contender& c) { return c.connection == connection; });
    contenders_.push_back({connection, std::move(hello), 0});
  }
  reconcile();
}

// A name in use goes to the newcomer only once its holder has failed to answer.
void Coordinator::settle_contenders() {
  for (Contender& contender : std::exchange(contenders_, {})) {
    const Profile& profile = contender.hello.profile;
    const auto holder = std::ranges::find(group_.seats, profile.name, &Seat::name);
    if (holder == group_.seats.end() || holder->profile.id == profile.id) {
      seat(contender.connection, std::move(contender.hello));
    } else if (contender.challenge != 0 && holder->report.seen >= contender.challenge) {
      refuse(contender.connection, profile.name,
             "a live island already has the name " + profile.name +
                 "; give each its own ZEROBAND_ISLAND");
    } else {
      if (contender.challenge == 0) {
        contender.challenge = ++serial_;
        letters_.push_back({holder->connection, Ping{serial_, ""}});
      }
      contenders_.push_back(std::move(contender));
    }
  }
}

void Coordinator::seat(ConnectionId connection, Hello hello) {
  Seat* seat = find(connection);
  if (seat == nullptr) {
    for (const Seat* stale :
         group_.select([&](const Seat& other) { return other.profile.id == hello.profile.id; })) {
      letters_.push_back({stale->connection, std::nullopt});
      unseat(*stale, "");
    }
    seat = &group_.seats.emplace_back();
    seat->connection = connection;
    seat->returning = hello.report.active;
    seat->place = {
        .id = hello.profile.id, .name = hello.profile.name, .addresses = hello.profile.addresses};
    for (const auto& [name, index] : former_indices_) {
      if (name == hello.profile.name) seat->place.index = index;
    }
    seat->profile = std::move(hello.profile);
  }
  if (hello.offer) {
    seat->model = identify(hello.offer->model);
    seat->layout = identify(hello.offer->model, hello.offer->layout);
    seat->place.traits = hello.offer->traits;
    seat->offer = std::move(hello.offer);
    seat->offered_at = ++serial_;
  }
  seat->report = std::move(hello.report);
  seat->report.state.model = seat->model;
  if (!seat->offer) seat->report.state = {};
  seat->peers = std::move(hello.peers);
  seat->heard = seat->operation_since = now_;
  if (hello.last_outcome) remember(*hello.last_outcome);
  std::erase_if(awaited_,
                [&](const auto& entry) { return entry.second.peer.name == seat->name(); });
  std::erase(departed_, seat->profile.id);
  // A new coordinator gathers the group of the first running island that reaches it.
  if (!group_.started && (seat->report.active || seat->report.live)) {
    for (const Peer& peer : seat->peers) await(peer, Time(seat->profile.heartbeat_timeout_ms));
  }
}

void Coordinator::on_report(Time now, ConnectionId connection, Report report) {
  now_ = now;
  Seat* seat = find(connection);
  if (seat == nullptr) {
    const auto waiting = std::ranges::find(contenders_, connection, &Contender::connection);
    if (waiting == contenders_.end() || !plausible(report)) return;
    waiting->hello.report = std::move(report);
    letters_.push_back({connection, Ping{0, "the earlier island of this name to time out"}});
    return;
  }
  seat->heard = now;
  if (report.seen < seat->must_see || !plausible(report)) return;
  report.state.model = seat->model;
  if (!seat->offer) report.state = {};
  if (!seat->report.operation || seat->pending(OpKind::join)) seat->operation_since = now;
  seat->report.seen = report.seen;
  seat->report.figures = report.figures;
  if (seat->report == report && contenders_.empty()) return;
  seat->report = std::move(report);
  reconcile();
}

void Coordinator::on_gone(Time now, ConnectionId connection, const std::string& how) {
  now_ = now;
  std::erase_if(contenders_, [&](const Contender& c) { return c.connection == connection; });
  if (const Seat* seat = find(connection)) {
    unseat(*seat, how);
    reconcile();
  }
}

void Coordinator::unseat(const Seat& seat, const std::string& how) {
  if (!how.empty()) group_.reasons.push_back(seat.name() + " " + how);
  redo_ = redo_ || seat.place.taking_part;
  departed_.push_back(seat.profile.id);
  former_indices_.emplace_back(seat.name(), seat.place.index);
  if (departed_.size() > kRemembered) departed_.pop_front();
  if (former_indices_.size() > kRemembered) former_indices_.pop_front();
  group_.seats.remove_if([&](const Seat& each) { return &each == &seat; });
}

void Coordinator::refuse(ConnectionId connection, const std::string& name,
                         const std::string& reason) {
  group_.reasons.push_back(name + " was refused: " + reason);
  letters_.push_back({connection, Refusal{reason}});
  letters_.push_back({connection, std::nullopt});
}

void Coordinator::await(const Peer& peer, Time timeout) {
  if (std::ranges::find(departed_, peer.id) == departed_.end() &&
      std::ranges::find(group_.seats, peer.name, &Seat::name) == group_.seats.end() &&
      awaited_.size() < kMaxIslands) {
    awaited_.try_emplace(peer.id, Awaited{peer, now_ + timeout});
  }
}

void Coordinator::on_dead(Id island) {
  const auto found = awaited_.find(island);
  if (found != awaited_.end()) found->second.deadline = Time::min();
}

void Coordinator::on_pause(Time now, ConnectionId own, Time hold) {
  now_ = now;
  for (auto& [id, entry] : awaited_) entry.deadline = std::max(entry.deadline, now + hold);
  for (const Seat* seat : group_.select([&](const Seat& s) { return s.connection != own; })) {
    const Peer peer{seat->profile.id, seat->name(), seat->profile.addresses.front(), false};
    letters_.push_back({seat->connection, std::nullopt});
    unseat(*seat, "");
    std::erase(departed_, peer.id);
    await(peer, hold);
  }
  for (Seat& seat : group_.seats) seat.heard = seat.operation_since = now;
}

void Coordinator::tick(Time now) {
  now_ = now;
  for (const Seat* silent : group_.select([&](const Seat& seat) {
         return now - seat.heard > Time(seat.profile.heartbeat_timeout_ms);
       })) {
    letters_.push_back({silent->connection, std::nullopt});
    unseat(*silent, "was silent for ZEROBAND_HEARTBEAT_TIMEOUT");
  }
  std::erase_if(awaited_, [&](const auto& entry) {
    if (now < entry.second.deadline) return false;
    group_.reasons.push_back(entry.second.peer.name + " was lost with the last coordinator");
    departed_.push_back(entry.first);
    return true;
  });
  reconcile();
  const auto due = group_.select([&](const Seat& seat) {
    return now - seat.pinged >= Time(seat.profile.heartbeat_timeout_ms) / kBeatsPerTimeout;
  });
  const std::string text = due.empty() ? "" : waiting();
  for (Seat* seat : due) {
    seat->pinged = now;
    letters_.push_back({seat->connection, Ping{++serial_, text}});
  }
}

std::string Coordinator::waiting() {
  std::vector<std::string> names;
  names.reserve(awaited_.size());
  for (const auto& [id, entry] : awaited_) names.push_back(entry.peer.name);
  return names.empty() ? whom_awaited(group_) : list_of(names) + " to find the new coordinator";
}

std::vector<ConnectionId> Coordinator::connections() const {
  std::vector<ConnectionId> all;
  for (const Seat& seat : group_.seats) all.push_back(seat.connection);
  for (const Contender& contender : contenders_) all.push_back(contender.connection);
  return all;
}

std::vector<Peer> Coordinator::awaited() const {
  std::vector<Peer> peers;
  peers.reserve(awaited_.size());
  for (const auto& [id, entry] : awaited_) peers.push_back(entry.peer);
  return peers;
}

bool Coordinator::seats(const std::string& address) const {
  return std::ranges::any_of(
      group_.seats, [&](const Seat& seat) { return seat.profile.addresses.front() == address; });
}

Host Coordinator::host() const {
  Host host = host_;
  host.islands = static_cast<uint32_t>(group_.seats.size());
  host.accepts = host.accepts || host.islands > 1;
  return host;
}

Survey Coordinator::survey(Time now) {
  Survey survey{.coordinator = host_.name, .state = group_.state, .waiting = waiting()};
  for (const Seat& seat : group_.seats) {
    std::string activity = "training";
    if (seat.place.behind) {
      activity = "fetching state";
    } else if (!seat.place.blocked.empty()) {
      activity = "waiting";
    } else if (seat.report.operation) {
      activity = seat.pending(OpKind::call) ? "in a call" : "in a round";
    } else if (!seat.active()) {
      activity = seat.report.live ? "late" : "starting";
    }
    if (now - seat.heard > Time(seat.profile.heartbeat_timeout_ms) / 2) activity = "silent";
    survey.islands.push_back({seat.place, activity, seat.report.figures});
    survey.settings = seat.profile.settings;
  }
  for (const auto& [when, text] : events_) {
    survey.events.push_back({std::chrono::duration<double>(now - when).count(), text});
  }
  return survey;
}

}  // namespace zeroband
