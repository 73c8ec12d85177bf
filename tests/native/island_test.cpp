// Whole islands over real sockets and TLS, each rank a thread, for the sanitizers to watch.
#include "run/island.h"

#include <netinet/in.h>

#include <boost/core/lightweight_test.hpp>
#include <cmath>
#include <future>

#include "run/switchboard.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kValues = 200'000;
constexpr auto kToken = "token";

std::pair<int, std::string> listen_anywhere() {
  const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  auto* raw = reinterpret_cast<sockaddr*>(&address);
  if (descriptor < 0 || bind(descriptor, raw, length) != 0 || listen(descriptor, SOMAXCONN) != 0 ||
      getsockname(descriptor, raw, &length) != 0) {
    throw std::runtime_error("cannot listen on loopback");
  }
  return {descriptor, "127.0.0.1:" + std::to_string(ntohs(address.sin_port))};
}

Result& await(Ticket& ticket) {
  if (ticket.wait_for(120s) != Ticket::Status::done) throw std::runtime_error("an operation hangs");
  if (!ticket.result().outcome.error.empty())
    throw std::runtime_error(ticket.result().outcome.error);
  return ticket.result();
}

// Every step lowers every weight by one, so any mean pseudo-gradient is one.
float anchor_after(uint64_t rounds) {
  float anchor = 0;
  float momentum = 0;
  for (uint64_t round = 0; round < rounds; ++round) {
    momentum = (0.5F * momentum) + 1;
    anchor -= 0.5F * (1 + (0.5F * momentum));
  }
  return anchor;
}

// Ranks are replicas. Rounds go on until `last` says so.
void train(const IslandConfig& config, int listener,
           const std::function<bool(const Outcome&)>& last) {
  Island island(config, {{listener}, kToken});
  Offer offer{.model = {{"weight", {kValues}}},
              .layout = {.ranks = static_cast<uint32_t>(config.siblings.size()), .groups = {{}}}};
  for (uint32_t rank = 0; rank < offer.layout.ranks; ++rank) offer.layout.groups[0].push_back(rank);
  offer.layout.shards.push_back({0, {{0}, {kValues}}, 0});
  auto state = std::make_shared<OuterState>(
      std::make_shared<Holding>(offer, config.rank, Rules{true, Codec::int8, {0.5F, 0.5F}, 1}));
  std::ranges::fill(state->anchor().floats(), config.profile.name == "a" ? 0.0F : 7.0F);
  std::ranges::fill(state->momentum().floats(), 0.0F);
  island.prepare_for_calls();
  island.attach(state, {.id = config.profile.id});
  std::vector<float> weights(kValues);
  const ShardArrays arrays{{reinterpret_cast<std::byte*>(weights.data())}};
  for (Operation operation;; operation = {OpKind::round, "", 1, 1}) {
    const auto ticket = island.begin(operation, arrays, 0);
    const Result& result = await(*ticket);
    if (result.adopted) state = result.adopted;
    if (result.update) state->apply(*result.update, arrays);
    std::ranges::transform(state->anchor().floats(), weights.begin(),
                           [](float g) { return g - 1; });
    const float expected = anchor_after(result.outcome.state.round);
    if (std::abs(weights.back() + 1 - expected) > 1e-3 * std::abs(expected)) {
      throw std::runtime_error("a wrong anchor at round " +
                               std::to_string(result.outcome.state.round));
    }
    if (last(result.outcome)) return;
    const Buffer ones = Buffer::allocate(kValues * sizeof(float));
    std::ranges::fill(ones.floats(), 1.0F);
    await(*island.call({CallKind::all_reduce, ones, DType::float32, ReduceOp::sum, true}));
    if (ones.floats().back() != 1) throw std::runtime_error("a wrong average");
  }
}

bool has(const Outcome& outcome, const std::string& name) {
  return std::ranges::count(outcome.contributors, name, &Contributor::name) > 0;
}

void a_run_with_a_join_and_a_lost_host() {
  std::vector<std::future<void>> ranks;
  std::string seed;
  const auto launch = [&](const std::string& name, uint32_t count,
                          const std::function<bool(const Outcome&)>& last) {
    IslandConfig config{.run = "run", .profile = {mix(1, name), name, {}, {}, 2, 20'000, 120'000}};
    std::vector<int> listeners;
    for (uint32_t rank = 0; rank < count; ++rank) {
      const auto [listener, address] = listen_anywhere();
      listeners.push_back(listener);
      config.siblings.push_back(address);
    }
    config.profile.addresses = config.siblings;
    config.holds_seed = seed.empty();
    if (seed.empty()) seed = config.siblings[0];
    config.seeds = {seed};
    for (config.rank = 0; config.rank < count; ++config.rank) {
      ranks.push_back(std::async(std::launch::async, train, config, listeners[config.rank], last));
    }
  };
  const auto three_without_a = [seen = 0](const Outcome& outcome) mutable {
    return outcome.ballot != 0 && !has(outcome, "a") && ++seen == 3;
  };
  std::promise<void> under_way;
  launch("a", 1, [&](const Outcome& outcome) {
    if (outcome.state.round == 3) under_way.set_value();
    return has(outcome, "c");
  });
  launch("b", 2, three_without_a);
  BOOST_TEST(under_way.get_future().wait_for(120s) == std::future_status::ready);
  BOOST_TEST_EQ(inquire(Security(kToken, false), seed, "run", 60s).islands.size(), 2U);
  BOOST_TEST_THROWS(inquire(Security("another", false), seed, "run", 60s), PeerError);
  launch("c", 2, three_without_a);
  for (auto& rank : ranks) BOOST_TEST_NO_THROW(rank.get());
}

}  // namespace
}  // namespace zeroband

int main() try {
  for (int repeat = 0; repeat < 3; ++repeat) zeroband::a_run_with_a_join_and_a_lost_host();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
