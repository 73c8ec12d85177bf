#include "runtime/channel_server.h"

#include <sys/resource.h>

#include "protocol/json.h"

namespace zeroband {
namespace {

constexpr Time kTick{25};

ElectionConfig election_config(const SessionConfig& config) {
  const Profile& profile = config.profile;
  return {config.run,
          {.id = profile.id, .name = profile.name, .address = profile.addresses.at(0)},
          config.seeds,
          config.holds_seed,
          Time(profile.heartbeat_timeout_ms)};
}

// Each rank takes a descriptor here, and the usual soft limit is 1,024.
void make_room_for(size_t ranks) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || ranks < limit.rlim_cur / 8) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

ChannelServer::ChannelServer(Loop& loop, const Network& network, const SessionConfig& config,
                             Deliver deliver)
    : loop_(loop),
      island_(config.profile.id),
      deliver_(std::move(deliver)),
      clients_(config.siblings.size()),
      election_(election_config(config), IslandProtocol(config.profile, config.index_wish),
                clock_now()),
      barrier_(election_, config.profile, clock_now()),
      driver_(loop, network, election_, [this] { send_directives(); }),
      timer_(loop, kTick, [this] { tick(); }) {
  make_room_for(clients_.size());
  driver_.flush();
}

void ChannelServer::accept(const Opened& opened) {
  const Greeting& greeting = opened.greeting;
  if (greeting.purpose == Purpose::control) return driver_.accept(opened);
  const uint32_t rank = greeting.from_rank;
  if (greeting.from_island != island_ || rank == 0 || rank >= clients_.size() ||
      !clients_[rank].backlog) {
    return;
  }
  const auto on_message = [this, rank](std::string_view text) {
    if (auto message = parse<RankMessage>(text)) hear(rank, std::move(*message));
  };
  const auto on_lost = [this, rank](ConnectionError /*error*/, const std::string& /*detail*/) {
    clients_[rank].connection.reset();
    barrier_.on_exit(clock_now(), rank);
    driver_.flush();
  };
  Client& client = clients_[rank];
  client.connection.emplace(loop_, opened, MessageConnection::Handlers{on_message, on_lost});
  // Any directive tells the rank that it is in. This one changes nothing.
  client.connection->send(serialise(Directive(Notice{.within_island = true})));
  for (const Buffer& text : *client.backlog) client.connection->send(text);
  client.backlog.reset();
}

void ChannelServer::update_island(const std::function<void(IslandProtocol&)>& change) {
  election_.update(clock_now(), change);
  driver_.flush();
}

void ChannelServer::leave() {
  election_.leave(clock_now());
  driver_.flush();
  driver_.close_all();
  for (Client& client : clients_) {
    if (client.connection) client.connection->finish();
  }
}

bool ChannelServer::drained() const {
  return driver_.drained() && std::ranges::none_of(clients_, [](const Client& client) {
           return client.connection.has_value();
         });
}

void ChannelServer::hear(uint32_t rank, RankMessage message) {
  barrier_.on_message(clock_now(), rank, std::move(message));
  driver_.flush();
}

void ChannelServer::send_directives() {
  for (Directive& directive : barrier_.take_directives()) {
    const Buffer text = clients_.size() > 1 ? Buffer::copy_of(serialise(directive)) : Buffer();
    for (Client& client : std::span(clients_).subspan(1)) {
      if (client.connection) client.connection->send(text);
      if (client.backlog) client.backlog->push_back(text);
    }
    deliver_(std::move(directive));
  }
}

void ChannelServer::tick() {
  barrier_.tick(clock_now());
  driver_.flush();
  for (Client& client : clients_) {
    if (client.connection) client.connection->keep_alive(kPingPeriod);
  }
}

}  // namespace zeroband
