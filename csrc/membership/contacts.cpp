// A node's search for other coordinators of its run.
#include "membership/node.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxContacts = 1024;
constexpr Time kEagerProbePeriod = 100ms;
constexpr Time kProbePeriod = 1s;
constexpr Time kDeadProbePeriod = 5s;
constexpr Time kForgetDeadAfter = 10min;

// Size comes before name so that a returning island does not take the role from a running group.
bool prevails(const Host& a, const Host& b) {
  return std::tie(a.standalone, a.accepts, a.islands, b.name, a.id) >
         std::tie(b.standalone, b.accepts, b.islands, a.name, b.id);
}

}  // namespace

ConnectionId Node::dial(const std::string& address) {
  const ConnectionId connection = std::exchange(next_connection_, next_connection_ + 2);
  actions_.emplace_back(Dial{connection, address});
  return connection;
}

void Node::learn(const std::string& address, bool urgent) {
  if (address.empty() || address == config_.self.address) return;
  if (contacts_.size() >= kMaxContacts && !contacts_.contains(address)) {
    const auto oldest = std::ranges::min_element(contacts_, {}, [](const auto& entry) {
      return std::tuple(entry.second.seed, entry.second.connection != 0, entry.second.learned);
    });
    contacts_.erase(oldest);
  }
  Contact& contact = contacts_[address];
  contact.learned = now_;
  contact.dead_since.reset();
  contact.urgent = contact.urgent || urgent;
}

std::optional<std::string> Node::probed_over(ConnectionId connection) const {
  if (connection % 2 == 0) return std::nullopt;
  for (const auto& [address, contact] : contacts_) {
    if (contact.connection == connection) return address;
  }
  return std::nullopt;
}

void Node::probe() {
  if (upstream_ || left_) return;
  std::erase_if(contacts_, [&](const auto& entry) {
    const Contact& contact = entry.second;
    return !contact.seed && contact.connection == 0 && contact.dead_since &&
           now_ - *contact.dead_since > kForgetDeadAfter;
  });
  const bool eager = !coordinator_ || !coordinator_->awaited().empty();
  for (auto& [address, contact] : contacts_) {
    if (contact.connection != 0 && now_ - contact.probed > config_.heartbeat_timeout) {
      send(std::exchange(contact.connection, 0), std::nullopt);
      on_probe_lost(address, Loss::closed, "no answer");
    }
    Time period = eager || contact.urgent ? kEagerProbePeriod : kProbePeriod;
    if (contact.dead_since && !contact.seed) period = kDeadProbePeriod;
    if (contact.connection != 0 || now_ - contact.probed < period) continue;
    contact.probed = now_;
    contact.urgent = false;
    if (coordinator_ && coordinator_->seats(address)) continue;
    contact.connection = dial(address);
    send(contact.connection,
         Probe{config_.run, coordinator_ ? std::optional(coordinator_->host()) : std::nullopt});
  }
}

Answer Node::answer() const {
  Answer answer{.run = config_.run, .id = config_.self.id};
  if (coordinator_) answer.hosting = coordinator_->host();
  if (upstream_) {
    answer.follows.push_back(upstream_->address);
    if (member_->view()) answer.follows.push_back(member_->view()->host.address);
  }
  return answer;
}

void Node::on_answer(const std::string& address, const Answer& answer) {
  if (answer.run != config_.run) {
    on_probe_lost(address, Loss::rejected,
                  "it serves the run " + answer.run + ", not " + config_.run + " (ZEROBAND_RUN)");
    return;
  }
  note_dead(address, answer.id);
  contacts_[address].dead_since.reset();
  const std::optional<Time> rival_since = std::exchange(contacts_[address].rival_since, {});
  if (upstream_ || answer.id == config_.self.id) return;
  for (const std::string& next : answer.follows) {
    if (!contacts_.contains(next) || contacts_[next].dead_since) learn(next, true);
  }
  if (!answer.hosting || !member_) return;
  // A lesser host that does not come over cannot dial this one, so this one must go to it.
  const bool stubborn = rival_since && now_ - *rival_since > config_.heartbeat_timeout / 2;
  if (!coordinator_ || prevails(*answer.hosting, coordinator_->host()) || stubborn) {
    follow(address, 0);
  } else {
    contacts_[address].rival_since = rival_since.value_or(now_);
  }
}

void Node::on_probe_lost(const std::string& address, Loss loss, const std::string& detail) {
  Contact& contact = contacts_[address];
  contact.rival_since.reset();
  if (loss != Loss::closed) {
    contact.dead_since = contact.dead_since.value_or(now_);
    note_dead(address, 0);
  }
  if (!member_ || member_->view() || coordinator_ || upstream_) return;
  const std::string problem = "the coordinator at " + address + ": " + detail;
  if (loss == Loss::rejected && contact.seed) {
    member_->halt("cannot use " + problem);
  } else {
    member_->on_disconnected(problem);
  }
}

// An awaited island that used to accept connections is dead if its address no longer leads to it.
// After a pause that proves too little: the run may have moved on to islands never seen here.
void Node::note_dead(const std::string& address, Id answered_by) {
  if (!coordinator_ || now_ < patient_until_) return;
  for (const Peer& peer : coordinator_->awaited()) {
    if (peer.address == address && peer.accepts && peer.id != answered_by) {
      coordinator_->on_dead(peer.id);
    }
  }
}

}  // namespace zeroband
