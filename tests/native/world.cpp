// The simulated network: ordered connections, delays, partitions and crashes.
#include "world.h"

#include <iostream>

namespace zeroband::simulation {

World::World(uint64_t seed, Conditions given)
    : conditions(std::move(given)),
      sites(conditions.islands + (conditions.standalone ? 1 : 0)),
      generator_(seed) {}

void World::say(size_t slot, const std::string& text) const {
  if (conditions.verbose) {
    std::cout << (now - 1h).count() << " ms " << name_of(slot) << ": " << text << '\n';
  }
}

void World::launch(size_t slot, const std::optional<Checkpoint>& checkpoint) {
  say(slot, checkpoint ? "launched from a checkpoint" : "launched");
  sites.at(slot) = std::make_unique<Site>(*this, slot, checkpoint);
  sites[slot]->pump();
}

void World::crash(size_t slot, bool power_cut) {
  say(slot, power_cut ? "power cut" : "ended");
  const auto site = std::move(sites.at(slot));
  for (Connection& connection : connections_) {
    for (End& end : connection) {
      if (end.launch != site->id || std::exchange(end.closed, true)) continue;
      power_cut ? end.outbox.clear() : end.outbox.push_back({now, std::nullopt});
    }
  }
}

void World::leave(size_t slot) {
  sites.at(slot)->node.value().leave(now);
  sites[slot]->pump();
  crash(slot);
}

void World::split(const std::set<size_t>& side) {
  for (const size_t slot : side) {
    say(slot, "split off");
    for (size_t other = 0; other < sites.size(); ++other) {
      if (side.contains(other)) continue;
      block(slot, other);
      block(other, slot);
    }
  }
}

bool World::linked(const Site& a, const Site& b) const {
  const auto& closed = conditions.dial_out_only;
  return &a == &b || (passes(a.slot, b.slot) && passes(b.slot, a.slot) && !a.frozen() &&
                      !b.frozen() && !(closed.contains(a.slot) && closed.contains(b.slot)));
}

// A launch's id ends in its slot.
Site* World::find(Id island) const {
  const auto& site = sites.at(island % 1024);
  return site && site->id == island ? site.get() : nullptr;
}

size_t World::living() const {
  return static_cast<size_t>(
      std::ranges::count_if(std::span(sites).first(conditions.islands),
                            [](const auto& site) { return site != nullptr; }));
}

Site* World::owner(const End& end) const { return end.closed ? nullptr : find(end.launch); }

void World::act(Site& site, Action action) {
  if (const auto* dial = std::get_if<Dial>(&action)) {
    // "seed" belongs to the standalone coordinator, or else to the first island.
    const size_t seed = conditions.standalone ? conditions.islands : 0;
    const size_t target =
        dial->address == "seed" ? seed : std::stoul(dial->address.substr(1)) - 1000;
    Connection& made = connections_.emplace_back();
    made[0] = {site.slot, site.id, dial->connection};
    made[1] = {target};
    ends_[{site.id, dial->connection}] = made.data();
    return;
  }
  auto& [id, message] = std::get<Letter>(action);
  const auto found = ends_.find({site.id, id});
  if (found == ends_.end() || found->second->closed) return;
  if (message && tap && !tap(site.slot, *message)) return;
  ++messages;
  found->second->closed = !message;
  const Time delay(random(conditions.longest_delay.count() + 1));
  found->second->outbox.push_back({now + delay, std::move(message)});
}

void World::establish(Connection& connection) {
  auto& [dialler, acceptor] = connection;
  Site* caller = owner(dialler);
  if (caller == nullptr) {
    acceptor.closed = true;
    return;
  }
  if (caller->frozen() || !passes(dialler.slot, acceptor.slot) ||
      !passes(acceptor.slot, dialler.slot) || conditions.dial_out_only.contains(acceptor.slot)) {
    return;
  }
  if (const auto& callee = sites[acceptor.slot]) {
    if (callee->frozen()) return;
    acceptor.launch = callee->id;
    acceptor.id = callee->last_visitor += 2;
    ends_[{callee->id, acceptor.id}] = &acceptor;
  } else {
    dialler.closed = acceptor.closed = true;
    caller->node.value().on_lost(now, dialler.id, Loss::no_server, "refused");
    caller->pump();
  }
}

void World::deliver(End& from, End& to) {
  while (!from.outbox.empty() && from.outbox.front().due <= now && passes(from.slot, to.slot)) {
    Site* site = owner(to);
    if (site == nullptr || site->frozen()) return;
    Packet packet = std::move(from.outbox.front());
    from.outbox.pop_front();
    if (packet.message) {
      site->node.value().on_message(now, to.id, std::move(*packet.message));
    } else {
      to.closed = true;
      site->node.value().on_lost(now, to.id, Loss::closed, "closed");
    }
    site->pump();
  }
}

void World::tick() {
  now += kTick;
  for (auto next = connections_.begin(); next != connections_.end();) {
    auto& [dialler, acceptor] = *next;
    if (acceptor.launch == 0) establish(*next);
    if (acceptor.launch != 0) {
      deliver(dialler, acceptor);
      deliver(acceptor, dialler);
    }
    if (dialler.closed && acceptor.closed) {
      for (const End& end : *next) ends_.erase({end.launch, end.id});
      next = connections_.erase(next);
    } else {
      ++next;
    }
  }
  const size_t first = random(sites.size());
  for (size_t i = 0; i < sites.size(); ++i) {
    const size_t slot = (first + i) % sites.size();
    if (!sites[slot] || sites[slot]->frozen()) continue;
    sites[slot]->tick();
    if (sites[slot]->halted.empty()) continue;
    crash(slot);
    launch(slot);  // As torchrun would.
  }
}

void World::run_for(Time duration) {
  for (const Time end = now + duration; now < end;) tick();
}

void World::run_until(const std::function<bool()>& done, const char* otherwise, Time limit) {
  for (const Time end = now + limit; !done(); tick()) require(now < end, otherwise);
}

void World::converge(uint64_t wanted) {
  const auto islands = std::span(sites).first(conditions.islands);
  for (const auto& site : islands) {
    if (site) site->full_commits = 0;
  }
  run_until(
      [&] {
        return std::ranges::all_of(
            islands, [&](const auto& site) { return !site || site->full_commits >= wanted; });
      },
      "the islands do not become one run that makes progress");
}

}  // namespace zeroband::simulation
