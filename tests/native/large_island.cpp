// Takes an island of any size through its join and its first round, in one process. Rank 0 has its
// real channel, barrier and coordinator. The other ranks share a thread, and all dial it at once.
// They use no TLS, which that one thread could not keep up with. No values move: a rank is done as
// soon as it is told to start.
//
// It reads {"hello": {"offer": ...}} from its input, and prints what the start has cost as JSON.
#include <netinet/in.h>

#include <chrono>
#include <ctime>
#include <fstream>
#include <future>
#include <iostream>
#include <sstream>

#include "layout/tiling.h"
#include "protocol/json.h"
#include "runtime/channel_client.h"
#include "runtime/channel_server.h"
#include "transport/acceptor.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kTimeoutMs = 60'000;

[[noreturn]] void fail(const std::string& why) {
  std::cerr << why << '\n';
  std::_Exit(1);
}

std::pair<int, std::string> listen_anywhere() {
  const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  auto* raw = reinterpret_cast<sockaddr*>(&address);
  if (descriptor < 0 || bind(descriptor, raw, length) != 0 || listen(descriptor, SOMAXCONN) != 0 ||
      getsockname(descriptor, raw, &length) != 0) {
    fail("cannot listen on loopback");
  }
  return {descriptor, "127.0.0.1:" + std::to_string(ntohs(address.sin_port))};
}

// A rank's script. Each has a buffer that differs from every other rank's.
class Rank {
 public:
  std::unique_ptr<RankChannel> channel;
  std::promise<Outcome> committed;
  std::map<Id, Layout> layouts;  // Only rank 0 keeps them.

  void join(uint32_t number, std::unique_ptr<RankChannel> own, Loop& loop) {
    number_ = number;
    channel = std::move(own);
    heartbeats_.emplace(loop, 500ms, [this] { channel->send(Heartbeat{{.settled = true}}); });
    channel->send(Operation());
  }

  void on_directive(const Directive& directive) {
    if (const auto* halt = std::get_if<Halt>(&directive)) fail(halt->reason.text);
    if (const auto* start = std::get_if<Start>(&directive))
      channel->send(Done{start->ballot, 1, 1});
    if (const auto* view = std::get_if<View>(&directive); view != nullptr && number_ == 0) {
      for (size_t i = 0; i < view->layouts.size(); ++i) {
        layouts[view->layout_ids[i]] = view->layouts[i];
      }
    }
    const auto* finish = std::get_if<Finish>(&directive);
    if (finish == nullptr) return;
    if (std::exchange(joined_, true)) return committed.set_value(finish->outcome);
    const std::string note = R"({"buffers": {"mean": [4, )" + std::to_string(number_) + "]}}";
    channel->send(Operation{.kind = OpKind::round, .weight = 1, .steps = 1, .note = note});
  }

 private:
  uint32_t number_ = 0;
  bool joined_ = false;
  std::optional<Timer> heartbeats_;
};

// What the data thread does with the view.
void plan(const Model& model, const std::map<Id, Layout>& layouts) {
  const auto& [id, layout] = *layouts.begin();
  validate(model, layout);
  if (identify(model, layout) != id) fail("the view has another layout");
  int64_t values = 0;
  for (const Shard& shard : shards_of(layout, 0)) values += shard.box.volume();
  const Tiling tiling(model, layouts, id, 0);
  for (const Chunk& chunk : tiling.chunks()) values -= static_cast<int64_t>(chunk.count);
  if (values != 0) fail("rank 0's chunks do not hold its shards");
}

double cpu_seconds(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) * 1e-9);
}

// That of getrusage() includes the parent's, from before exec.
double peak_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kilobytes = 0;
  status >> kilobytes;
  return 1024 * kilobytes;
}

[[noreturn]] void start(const std::string& text) {
  const auto began = std::chrono::steady_clock::now();
  const Offer offer = std::get<Hello>(parse<Message>(text).value()).offer.value();
  const auto listener = listen_anywhere();
  const std::vector<std::string> addresses(offer.layout.ranks, listener.second);
  SessionConfig config{.run = "run",
                       .profile = {1, "a", addresses, {}, 1, kTimeoutMs, kTimeoutMs},
                       .siblings = addresses,
                       .holds_seed = true};
  const Network network{{"", false}, {}};
  Loop first("rank 0", fail);
  Loop others("other ranks", fail);
  std::vector<Rank> ranks(offer.layout.ranks);
  const auto deliver_to = [](Rank& rank, Loop& loop) {
    return [&](const Directive& directive) {
      loop.post([&rank, directive] { rank.on_directive(directive); });
    };
  };
  first.call([&] {
    auto server =
        std::make_unique<ChannelServer>(first, network, config, deliver_to(ranks[0], first));
    server->update_island([&](IslandProtocol& island) { island.offer(offer, {.id = 5}); });
    ranks[0].join(0, std::move(server), first);
  });
  others.call([&] {
    for (config.rank = 1; config.rank < ranks.size(); ++config.rank) {
      Rank& rank = ranks[config.rank];
      const auto deliver = [&rank](const Directive& directive) { rank.on_directive(directive); };
      rank.join(config.rank, std::make_unique<ChannelClient>(others, network, config, deliver),
                others);
    }
  });
  std::optional<Acceptor> acceptor;
  first.call([&] {
    std::vector<Socket> listeners;
    listeners.push_back(Socket::listening(listener.first));
    acceptor.emplace(first, network.security, std::move(listeners),
                     [&](const Opened& opened) { ranks[0].channel->accept(opened); });
  });
  Outcome outcome;
  for (Rank& rank : ranks) {
    auto committed = rank.committed.get_future();
    if (committed.wait_for(2min) != std::future_status::ready) fail("the round hangs");
    outcome = committed.get();
    if (outcome.error || outcome.state.round != 1) fail("no commit: " + outcome.error.text);
  }
  plan(offer.model, ranks[0].layouts);
  double of_others = 0;
  others.call([&] { of_others = cpu_seconds(CLOCK_THREAD_CPUTIME_ID); });
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
  std::cout << R"({"seconds": )" << seconds.count() << R"(, "CPU seconds": )"
            << cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - of_others << R"(, "MB a rank": )"
            << peak_bytes() / 1e6 << R"(, "note": )" << outcome.contributors.at(0).note.size()
            << R"(, "view": )" << serialise(Directive(View{.layouts = {offer.layout}})).size()
            << "}\n"
            << std::flush;
  std::_Exit(0);  // The loops still use all of the above.
}

}  // namespace
}  // namespace zeroband

int main() try {
  std::ostringstream input;
  input << std::cin.rdbuf();
  zeroband::start(input.str());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
