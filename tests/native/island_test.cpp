// Whole islands over real sockets and TLS, each rank a thread, for the sanitizers to watch.
#include "run/island.h"

#include <netinet/in.h>

#include <boost/core/lightweight_test.hpp>
#include <cmath>
#include <cstdlib>
#include <future>
#include <map>

#include "kernels/digest.h"
#include "run/switchboard.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kValues = 200'000;
constexpr float kRate = 0.5F;
constexpr float kMomentum = 0.5F;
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

// In [-1, 1), and unrelated for any two arguments.
float noise(uint64_t seed, size_t position) {
  return (static_cast<float>(mix(seed, position) >> 40) * 0x1p-23F) - 1;
}

void fill_with_noise(std::span<float> values, uint64_t seed) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = noise(seed, i);
}

uint64_t steps_of(const std::string& island) {
  return std::map<std::string, uint64_t>{{"a", 1}, {"b", 4}, {"c", 2}}.at(island);
}
uint64_t pseudo_gradient_seed(const std::string& island, uint64_t round) {
  return mix(round, island);
}
uint64_t call_seed(const std::string& island, uint32_t rank, uint64_t round) {
  return mix(mix(round, island), rank);
}

void require_close(float actual, float expected, float tolerance, const char* what, size_t at) {
  if (std::abs(actual - expected) <= tolerance) return;
  throw std::runtime_error(std::string(what) + " is " + std::to_string(actual) + ", not " +
                           std::to_string(expected) + ", at position " + std::to_string(at));
}

struct StateCopy {
  explicit StateCopy(const OuterState& state)
      : anchor(state.anchor().floats().begin(), state.anchor().floats().end()),
        momentum(state.momentum().floats().begin(), state.momentum().floats().end()) {}
  std::vector<float> anchor;
  std::vector<float> momentum;
};

// Every value must have taken one Nesterov step on the mean pseudo-gradient, weighted by steps.
void check_round(const StateCopy& before, const OuterState& after, const Outcome& outcome) {
  std::vector<float> sum(kValues);
  float steps = 0;
  for (const Contributor& each : outcome.contributors) {
    if (each.weight == 0) continue;
    const auto weight = static_cast<float>(steps_of(each.name));
    const uint64_t seed = pseudo_gradient_seed(each.name, outcome.state.round - 1);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * noise(seed, i);
    steps += weight;
  }
  // Each of two int8 encodings moves a value of at most one by up to 1/254.
  constexpr float kTolerance = (2.0F / 254) + 1e-4F;
  for (size_t i = 0; i < sum.size(); ++i) {
    const float mean = sum[i] / steps;
    const float momentum = (kMomentum * before.momentum[i]) + mean;
    const float anchor = before.anchor[i] - (kRate * (mean + (kMomentum * momentum)));
    require_close(after.momentum().floats()[i], momentum, kTolerance, "the momentum", i);
    require_close(after.anchor().floats()[i], anchor, kTolerance, "the anchor", i);
  }
}

// Islands make their calls after the same round, whose number seeds what they send.
void check_an_average(Island& island, uint64_t round) {
  const Buffer data = Buffer::allocate(kValues * sizeof(float));
  const IslandConfig& config = island.config();
  fill_with_noise(data.floats(), call_seed(config.profile.name, config.rank, round));
  const auto ticket =
      island.call({CallKind::all_reduce, data, DType::float32, ReduceOp::sum, true});
  std::vector<float> sum(kValues);
  float ranks = 0;
  for (const Contributor& each : await(*ticket).outcome.contributors) {
    for (uint32_t rank = 0; rank < each.ranks; ++rank) {
      const uint64_t seed = call_seed(each.name, rank, round);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += noise(seed, i);
      ranks += 1;
    }
  }
  for (size_t i = 0; i < sum.size(); ++i) {
    require_close(data.floats()[i], sum[i] / ranks, 1e-6F, "an average", i);
  }
}

// After a round all ranks must hold the same bits. This is what checks a downloaded state.
class StateDigests {
 public:
  void check(uint64_t round, const OuterState& state) {
    const uint64_t own =
        mix(digest(state.anchor().floats(), 0), digest(state.momentum().floats(), 0));
    const std::scoped_lock lock(mutex_);
    if (by_round_.try_emplace(round, own).first->second != own) {
      throw std::runtime_error("ranks differ after round " + std::to_string(round));
    }
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> by_round_;
};

// Ranks are replicas. Rounds go on until `last` says so.
void train(const IslandConfig& config, int listener, StateDigests& digests,
           const std::function<bool(const Outcome&)>& last) try {
  const std::string& name = config.profile.name;
  Island island(config, {{listener}, kToken});
  Offer offer{.model = {{"weight", {kValues}}},
              .layout = {.ranks = static_cast<uint32_t>(config.siblings.size()), .groups = {{}}}};
  for (uint32_t rank = 0; rank < offer.layout.ranks; ++rank) offer.layout.groups[0].push_back(rank);
  offer.layout.shards.push_back({0, {{0}, {kValues}}, 0});
  auto state = std::make_shared<OuterState>(std::make_shared<Holding>(
      offer, config.rank, Rules{true, Codec::int8, {kRate, kMomentum}, 1}));
  fill_with_noise(state->anchor().floats(), config.profile.id);
  std::ranges::fill(state->momentum().floats(), 0.0F);
  island.prepare_for_calls();
  island.attach(state, {.id = config.profile.id});
  std::vector<float> weights(kValues);
  const ShardArrays arrays{{reinterpret_cast<std::byte*>(weights.data())}};
  for (Operation operation;; operation = {OpKind::round, "", steps_of(name), steps_of(name)}) {
    const StateCopy before(*state);
    const auto ticket = island.begin(operation, arrays, 0);
    const Result& result = await(*ticket);
    const uint64_t round = result.outcome.state.round;
    if (result.adopted) state = result.adopted;
    if (result.update) state->apply(*result.update, arrays);
    if (result.update && !result.adopted) check_round(before, *state, result.outcome);
    digests.check(round, *state);
    if (last(result.outcome)) return;
    check_an_average(island, round);
    fill_with_noise(weights, pseudo_gradient_seed(name, round));
    std::ranges::transform(state->anchor().floats(), weights, weights.begin(), std::minus());
  }
} catch (const std::exception& error) {
  std::cout << config.profile.name << ": " << error.what() << '\n' << std::flush;
  std::_Exit(1);  // The other ranks would wait for this one until their deadlines.
}

bool has(const Outcome& outcome, const std::string& name) {
  return std::ranges::count(outcome.contributors, name, &Contributor::name) > 0;
}

void a_run_with_a_join_and_a_lost_host() {
  StateDigests digests;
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
      ranks.push_back(std::async(std::launch::async, train, config, listeners[config.rank],
                                 std::ref(digests), last));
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
  for (auto& rank : ranks) rank.get();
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
