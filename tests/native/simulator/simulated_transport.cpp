#include "simulated_transport.h"

#include <utility>

namespace zeroband::simulation {
namespace {

constexpr Time kLinger = 2s;  // Of a link that is no longer wanted, as in TcpLink.
constexpr Time kLongBacklog = 1s;
constexpr Time kTimeToRedial = kHeartbeat / 4;

}  // namespace

SimulatedTransport::SimulatedTransport(Environment& environment, Process& process, size_t slot,
                                       Id island, uint32_t rank)
    : environment_(environment),
      process_(process),
      slot_(slot),
      island_(island),
      rank_(rank),
      ticked_(environment.now()) {
  environment_.listeners[{island, rank}] = this;
}

SimulatedTransport::~SimulatedTransport() {
  environment_.listeners.erase({island_, rank_});
  for (auto& [key, link] : links_) {
    if (link.connection) link.connection->ends[link.side] = nullptr;
  }
}

void SimulatedTransport::close_links() {
  for (auto& [key, link] : links_) {
    if (link.connection) link.connection->closed = true;
  }
}

void SimulatedTransport::want(const std::map<LinkKey, std::string>& addresses) {
  for (const auto& [key, address] : addresses) links_[key];
  for (auto& [key, link] : links_) {
    const bool wanted = addresses.contains(key);
    if (std::exchange(link.wanted, wanted) == wanted) continue;
    link.changed = link.heard = link.drained = environment_.now();
    link.closed.reset();
    // The others are dialled at the next tick.
    if (!environment_.dice.one_in(4)) dial(key, link);
  }
}

void SimulatedTransport::dial(const LinkKey& key, Link& link) {
  if (!link.wanted || link.connection) return;
  const auto found = environment_.listeners.find({key.island, key.rank});
  if (found == environment_.listeners.end()) return;
  SimulatedTransport& peer = *found->second;
  const bool remote = key.island != island_;
  if (environment_.clock.frozen(peer.process_)) return;
  const bool direct = !remote || environment_.may_dial(slot_, peer.slot_);
  std::vector<Hop> hops;
  if (!direct) {
    const auto wish = peer.links_.find(key_at_peer(key));
    if (wish == peer.links_.end() || !wish->second.wanted) return;
    const std::optional<Hop> relay = relay_to(peer);
    if (!relay || environment_.now() - link.changed < kHeartbeat / 4) return;
    hops = {*relay};
  }
  Link& theirs = peer.links_[key_at_peer(key)];
  if (theirs.connection) return;  // It has yet to hear of the last break.
  link.connection = theirs.connection =
      std::make_shared<Connection>(Connection{{this, &peer}, {slot_, peer.slot_}});
  link.connection->hops = std::move(hops);
  link.closed = theirs.closed = std::nullopt;
  link.side = 0;
  theirs.side = 1;
  link.heard = theirs.heard = environment_.now();
  // Over TCP both ends dial, if they can.
  peer.accepts_ = peer.accepts_ || (remote && direct);
  accepts_ = accepts_ || (remote && environment_.may_dial(peer.slot_, slot_));
  if (!link.queue.empty()) flush_soon();
  if (!theirs.queue.empty()) peer.flush_soon();
}

std::optional<Hop> SimulatedTransport::relay_to(const SimulatedTransport& peer) const {
  if (!environment_.conditions.relays) return std::nullopt;
  for (const std::string& address : relays_) {
    const size_t slot = environment_.slot_at(address);
    const auto found = environment_.relays.find(slot);
    if (found == environment_.relays.end() || environment_.clock.frozen(*found->second)) continue;
    const auto reaches = [&](const SimulatedTransport& end) {
      return (end.slot_ == slot || environment_.may_dial(end.slot_, slot)) &&
             std::ranges::any_of(end.relays_, [&](const std::string& own) {
               return environment_.slot_at(own) == slot;
             });
    };
    if (reaches(*this) && reaches(peer)) return Hop{slot, found->second};
  }
  return std::nullopt;
}

void SimulatedTransport::tick(bool /*busy*/) {
  const Time now = environment_.now();
  const bool was_stopped = now - std::exchange(ticked_, now) > kHeartbeat / 2;
  for (auto next = links_.begin(); next != links_.end();) {
    auto& [key, link] = *next;
    if (was_stopped) link.heard = now;
    link.connection ? watch(key, link) : dial(key, link);
    if (link.queue.empty() && (!link.connection || link.connection->inboxes[1 - link.side].empty()))
      link.drained = now;
    const bool idle = !link.wanted && !link.connection &&
                      (link.queue.empty() || key.purpose == Purpose::transfer);
    next = idle ? links_.erase(next) : std::next(next);
  }
}

void SimulatedTransport::watch(const LinkKey& key, Link& link) {
  const Time now = environment_.now();
  Connection& connection = *link.connection;
  const SimulatedTransport* peer = connection.ends[1 - link.side];
  const size_t other = connection.slots[1 - link.side];
  std::vector<Hop>& hops = connection.hops;
  // A link leaves its relay without a break, once it can.
  if (!hops.empty() && environment_.may_dial(slot_, other)) hops.clear();
  const bool relay_ended = !hops.empty() && hops.front().process->killed;
  const bool hears =
      environment_.passes(slot_, hops, other) && environment_.passes(other, hops, slot_);
  if (hears) let_bytes_cross(key, link);
  if (hears && peer != nullptr && !environment_.clock.frozen(peer->process_)) link.heard = now;
  const bool unwanted = link.side == 0 && !link.wanted && now - link.changed > kLinger;
  if (!(hears && connection.closed) && !relay_ended && !unwanted &&
      now - link.heard <= kHeartbeat) {
    return receive(key, link);  // Whatever a partition has held up.
  }
  if (hears && connection.closed && hops.empty()) link.closed = now;
  connection.closed = true;
  connection.ends[link.side] = nullptr;
  link.connection.reset();
  handlers_.on_break(key);
}

void SimulatedTransport::let_bytes_cross(const LinkKey& key, Link& link) {
  std::list<Incoming>& inbox = link.connection->inboxes[link.side];
  if (inbox.empty() || inbox.front().paused) return;
  if (!inbox.front().frame.payload.empty())
    bytes_received_[key.purpose] += 1;  // Some part of a frame that is under way.
  double room = environment_.bytes_per_second(link.connection->slots[1 - link.side], slot_) *
                std::chrono::duration<double>(kTick).count();
  for (Incoming& incoming : inbox) {
    const double crossed = std::min(room, incoming.bytes_to_cross);
    incoming.bytes_to_cross -= crossed;
    room -= crossed;
  }
}

void SimulatedTransport::send(const LinkKey& key, LazyFrame frame) {
  links_[key].queue.push_back(std::move(frame));
  flush_soon();
}

void SimulatedTransport::drop_queued(Purpose purpose) {
  for (auto& [key, link] : links_) {
    if (key.purpose == purpose) link.queue.clear();
  }
}

void SimulatedTransport::flush_soon() {
  if (std::exchange(flush_due_, true)) return;
  environment_.clock.after(environment_.local_delay(), process_, [this] {
    flush_due_ = false;
    for (auto& [key, link] : links_) flush(key, link);
  });
}

void SimulatedTransport::flush(const LinkKey& key, Link& link) {
  while (link.connection && !link.queue.empty()) {
    std::optional<Frame> frame = link.queue.front()();
    if (!frame) return;
    link.queue.pop_front();
    frame->header.length = static_cast<uint32_t>(frame->payload.size());
    check(frame->header);
    if (key.island != island_) bytes_sent_ += sizeof(FrameHeader) + frame->payload.size();
    Connection& connection = *link.connection;
    const uint64_t odds = environment_.conditions.frames_per_break;
    if (odds != 0 && environment_.dice.one_in(odds)) {
      environment_.say(slot_, "a link of rank ", rank_, " breaks");
      connection.closed = true;
    }
    SimulatedTransport* peer = connection.ends[1 - link.side];
    if (connection.closed || peer == nullptr) continue;
    const Time due = environment_.now() + delay_of(key, frame->header);
    const bool limited = std::isfinite(environment_.bytes_per_second(slot_, peer->slot_));
    const double bytes = limited ? frame->header.length : 0;
    connection.inboxes[1 - link.side].push_back(
        {.frame = std::move(*frame), .due = due, .bytes_to_cross = bytes});
    peer->receive_at(due, key_at_peer(key));
  }
}

// The first chunk of a state is quick, so that a slow download is half done for a while.
Time SimulatedTransport::delay_of(const LinkKey& key, const FrameHeader& header) {
  if (key.island == island_) return environment_.local_delay();
  if (header.type != FrameType::state || header.as<TransferFields>().chunk == 0) {
    return environment_.network_delay();
  }
  const Time half = environment_.conditions.download_time / 2;
  return half + environment_.dice.up_to(half);
}

void SimulatedTransport::receive_at(Time due, const LinkKey& key) {
  environment_.clock.at(due, process_, [this, key] {
    const auto found = links_.find(key);
    if (found != links_.end() && found->second.connection) receive(key, found->second);
  });
}

void SimulatedTransport::receive(const LinkKey& key, Link& link) {
  Connection& connection = *link.connection;
  std::list<Incoming>& inbox = connection.inboxes[link.side];
  if (inbox.empty() ||
      !environment_.passes(connection.slots[1 - link.side], connection.hops, slot_))
    return;
  // A paused frame holds back all that were sent after it, as on one TCP connection.
  for (auto next = inbox.begin(); next != inbox.end() && !next->paused;) {
    if (next->due <= environment_.now() && next->bytes_to_cross == 0 && offer(key, *next)) {
      next = inbox.erase(next);
    } else if (!next->paused) {
      ++next;
    }
  }
}

// No simulated peer misbehaves, so a PeerError from a handler ends the simulation.
bool SimulatedTransport::offer(const LinkKey& key, Incoming& incoming) {
  const auto& [header, payload] = incoming.frame;
  if (!incoming.into) {
    Reception reception = handlers_.on_header(key, header);
    incoming.paused = reception.kind == Reception::Kind::pause;
    if (reception.kind != Reception::Kind::read) return !incoming.paused;
    require(reception.into.size() == header.length, "the room for a payload has another length");
    incoming.into = std::move(reception.into);
    if (environment_.dice.one_in(8)) {
      incoming.due = environment_.now() + environment_.network_delay();
      receive_at(incoming.due, key);
      return false;
    }
  }
  std::ranges::copy(payload.bytes(), incoming.into->data());
  bytes_received_[key.purpose] += payload.size();
  const bool from_donor =
      key.island != island_ && environment_.listeners.contains({key.island, key.rank});
  if (header.type == FrameType::state && from_donor) state_bytes_ += payload.size();
  handlers_.on_frame(key, {header, std::move(*incoming.into)});
  return true;
}

void SimulatedTransport::resume() {
  for (auto& [key, link] : links_) {
    if (!link.connection) continue;
    for (Incoming& incoming : link.connection->inboxes[link.side]) {
      if (std::exchange(incoming.paused, false)) receive_at(environment_.now(), key);
    }
  }
}

bool SimulatedTransport::up(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found != links_.end() && found->second.connection;
}

size_t SimulatedTransport::queued(const LinkKey& key) const {
  const auto found = links_.find(key);
  return found == links_.end() ? 0 : found->second.queue.size();
}

size_t SimulatedTransport::bytes_arriving(const LinkKey& key) const {
  if (!up(key)) return 0;
  const Link& link = links_.at(key);
  size_t bytes = 0;
  for (const Incoming& each : link.connection->inboxes[link.side]) {
    if (each.bytes_to_cross > 0)
      bytes += each.frame.header.length - static_cast<size_t>(each.bytes_to_cross);
  }
  return bytes;
}

uint64_t SimulatedTransport::bytes_received(Purpose purpose) const {
  const auto found = bytes_received_.find(purpose);
  return found == bytes_received_.end() ? 0 : found->second;
}

Transport::Health SimulatedTransport::health() const {
  Health health{.accepts = accepts_};
  for (const auto& [key, link] : links_) {
    if (!link.wanted) continue;
    if (key.island != island_ && key.purpose != Purpose::transfer &&
        environment_.now() - link.drained > kLongBacklog) {
      health.backlogged.insert(key.island);
    }
    if (link.connection) {
      for (const Hop& hop : link.connection->hops)
        health.routes[key.island] = {key.island, name_of(hop.slot)};
      continue;
    }
    if (environment_.now() - link.heard > kHeartbeat) {
      health.unreachable.insert(key.island);
    } else {
      health.settled = false;
      if (link.closed && environment_.now() - *link.closed > kTimeToRedial)
        health.hung_up.insert(key.island);
    }
  }
  for (const auto& [key, link] : links_) {
    if (link.connection) health.hung_up.erase(key.island);
  }
  return health;
}

}  // namespace zeroband::simulation
