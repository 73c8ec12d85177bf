// Whole islands over real sockets and TLS, each rank a thread, for the sanitizers to watch.
#include "runtime/session.h"

#include <netinet/in.h>

#include <boost/core/lightweight_test.hpp>
#include <cmath>
#include <cstdlib>
#include <future>
#include <map>
#include <thread>

#include "diloco/diloco_schedule.h"
#include "diloco/outer_optimizer.h"
#include "runtime/status_client.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kValues = 530'000;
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

Result& await(Work& work) {
  if (work.wait_for(120s) != Work::Status::done) throw std::runtime_error("an operation hangs");
  if (const Reason& error = work.result().outcome.error) throw std::runtime_error(error.text);
  return work.result();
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
  explicit StateCopy(const OuterOptimizer& state)
      : anchor(state.anchor().floats().begin(), state.anchor().floats().end()),
        momentum(state.momentum().floats().begin(), state.momentum().floats().end()) {}
  std::vector<float> anchor;
  std::vector<float> momentum;
};

// Every value must have taken one Nesterov step on the mean pseudo-gradient, weighted by steps.
void check_round(const StateCopy& before, const OuterOptimizer& after, const Outcome& outcome) {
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
void check_an_average(Session& session, uint64_t round) {
  const Buffer data = Buffer::allocate(kValues * sizeof(float));
  const SessionConfig& config = session.config();
  fill_with_noise(data.floats(), call_seed(config.profile.name, config.rank, round));
  const auto work = session.submit(
      request_for({CallKind::all_reduce, data, DType::float32, ReduceOp::sum, true}));
  std::vector<float> sum(kValues);
  float ranks = 0;
  for (const Contributor& each : await(*work).outcome.contributors) {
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
  void check(uint64_t round, const OuterOptimizer& state) {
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
void train(const SessionConfig& config, int listener, StateDigests& digests,
           const std::function<bool(const Outcome&)>& last) try {
  const std::string& name = config.profile.name;
  Session session(config, {{listener}, kToken});
  Offer offer{.model = {{{"weight", {kValues}}}},
              .layout = {.ranks = static_cast<uint32_t>(config.siblings.size()), .groups = {{}}},
              .policy = {.codec_up = CodecId::int8,
                         .codec_down = CodecId::int8,
                         .lr = kRate,
                         .momentum = kMomentum}};
  for (uint32_t rank = 0; rank < offer.layout.ranks; ++rank) offer.layout.groups[0].push_back(rank);
  offer.layout.shards.push_back({0, {{0}, {kValues}}, 0});
  auto state = std::make_shared<OuterOptimizer>(std::make_shared<LocalModel>(offer, config.rank));
  fill_with_noise(state->anchor().floats(), config.profile.id);
  std::ranges::fill(state->momentum().floats(), 0.0F);
  DiLoCoSchedule schedule(offer.policy, config.profile.id, name);
  schedule.set_state_id(config.profile.id);
  session.prepare_for_calls();
  session.attach(state, schedule.version(), false);
  std::vector<float> weights(kValues);
  std::vector<float> change(kValues);
  uint64_t rounds = 0;
  const ShardArrays arrays{{reinterpret_cast<std::byte*>(weights.data())}};
  for (Operation operation = schedule.join(false);;) {
    const StateCopy before(*state);
    const auto work = session.submit({.operation = operation, .input = {arrays}, .held = true});
    session.release(work, state, arrays, {{reinterpret_cast<std::byte*>(change.data())}}, ++rounds);
    const Outcome& outcome = await(*work).outcome;
    const std::shared_ptr<Mode> adopted = work->result().round.adopted;
    const bool updates = work->result().round.update.has_value();
    operation.kind == OpKind::join ? schedule.on_join(outcome, adopted != nullptr, false)
                                   : schedule.finish(outcome, adopted != nullptr);
    const uint64_t round = outcome.state.round;
    if (adopted) state = std::dynamic_pointer_cast<OuterOptimizer>(adopted);
    BOOST_TEST(session.step(work, state, {}, 120s).value().get().has_value());
    if (updates && !adopted) {
      check_round(before, *state, outcome);
      std::ranges::transform(state->anchor().floats(), weights, weights.begin(), std::minus());
      BOOST_TEST(weights == change);
    }
    digests.check(round, *state);
    if (last(outcome)) return;
    check_an_average(session, round);
    fill_with_noise(weights, pseudo_gradient_seed(name, round));
    std::ranges::transform(state->anchor().floats(), weights, weights.begin(), std::minus());
    schedule.count_steps(steps_of(name), 0);
    operation = schedule.begin(schedule.next(Occasion::step), false);
  }
} catch (const std::exception& error) {
  std::cout << config.profile.name << ": " << error.what() << '\n' << std::flush;
  std::_Exit(1);  // The other ranks would wait for this one until their deadlines.
}

bool has(const Outcome& outcome, const std::string& name) {
  return std::ranges::count(outcome.contributors, name, &Contributor::name) > 0;
}

// Each rank's configuration and listening socket. The first island sets the seed.
std::vector<std::pair<SessionConfig, int>> ranks_of(const std::string& name, uint32_t count,
                                                    std::string& seed, Time heartbeat_timeout) {
  const auto timeout = static_cast<uint32_t>(heartbeat_timeout.count());
  // An island of one rank does its arithmetic on the data thread, and the others on workers.
  SessionConfig config{.run = "run",
                       .profile = {mix(1, name), name, {}, {}, 2, timeout, 120'000},
                       .workers = 2 * (count - 1)};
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
  std::vector<std::pair<SessionConfig, int>> ranks;
  for (; config.rank < count; ++config.rank) ranks.emplace_back(config, listeners[config.rank]);
  return ranks;
}

// Two islands of two ranks that only make calls.
class Callers {
 public:
  explicit Callers(Time heartbeat_timeout) {
    std::string seed;
    for (const std::string name : {"a", "b"}) {
      for (const auto& [config, listener] : ranks_of(name, 2, seed, heartbeat_timeout)) {
        sessions.push_back(std::make_unique<Session>(config, Access{{listener}, kToken}));
        sessions.back()->prepare_for_calls();
      }
    }
    for (const auto& each : sessions) BOOST_TEST(each->status().wait_for_view(true, 120s));
  }

  // Every rank makes the call that `make` gives for its position. Returns rank 0's outcome.
  Outcome call(const std::function<Call(size_t)>& make) {
    std::vector<std::shared_ptr<Work>> works;
    works.reserve(sessions.size());
    for (const auto& each : sessions)
      works.push_back(each->submit(request_for(make(works.size()))));
    for (const auto& work : works) BOOST_TEST(work->wait_for(120s) == Work::Status::done);
    for (const auto& work : works) {
      BOOST_TEST(work->result().outcome.error == works[0]->result().outcome.error);
    }
    return works[0]->result().outcome;
  }

  std::vector<std::unique_ptr<Session>> sessions;
};

// The data thread lets go of a call's memory, and here that takes it two and a half timeouts.
void a_busy_data_thread_is_not_taken_for_dead() {
  static constexpr Time kTimeout = 2s;
  Callers callers(kTimeout);
  std::array<std::byte, 4> bytes{};
  const auto slow_to_free = [&](size_t position) {
    const std::shared_ptr<void> owner(nullptr,
                                      [position, caller = std::this_thread::get_id()](void*) {
                                        BOOST_TEST(std::this_thread::get_id() != caller);
                                        if (position == 3)
                                          std::this_thread::sleep_for(5 * kTimeout / 2);
                                      });
    return Call{CallKind::all_reduce, {owner, &bytes.at(position), 1}};
  };
  BOOST_TEST_EQ(callers.call(slow_to_free).contributors.size(), 2U);
  BOOST_TEST_EQ(callers.call([](size_t) { return Call(); }).contributors.size(), 2U);
  for (const Event& event : callers.sessions[0]->status().take_events()) {
    BOOST_TEST_EQ(event.kind == EventKind::joined ? "" : event.text, "");
  }
}

// That happens when islands come or go between a broadcast's submission and its turn.
void two_roots_of_a_broadcast_are_an_error() {
  Callers callers(20s);
  std::array<std::byte, 4> bytes{std::byte{1}, std::byte{2}, std::byte{3}, std::byte{4}};
  const auto before = bytes;
  const Outcome outcome = callers.call([&](size_t position) {
    return Call{.kind = CallKind::broadcast,
                .data = {nullptr, &bytes.at(position), 1},
                .is_root = position % 2 == 0};
  });
  BOOST_TEST(outcome.error.text.starts_with("2 ranks took themselves for the root"));
  BOOST_TEST(bytes == before);
}

void a_run_with_a_join_and_a_lost_coordinator() {
  StateDigests digests;
  std::vector<std::future<void>> ranks;
  std::string seed;
  const auto launch = [&](const std::string& name, uint32_t count,
                          const std::function<bool(const Outcome&)>& last) {
    for (const auto& [config, listener] : ranks_of(name, count, seed, 20s)) {
      ranks.push_back(
          std::async(std::launch::async, train, config, listener, std::ref(digests), last));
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
  BOOST_TEST_EQ(request_status({{kToken, false}}, seed, {.run = "run"}, 60s).islands.size(), 2U);
  BOOST_TEST_THROWS(request_status({{"another", false}}, seed, {.run = "run"}, 60s), PeerError);
  launch("c", 2, three_without_a);
  for (auto& rank : ranks) rank.get();
}

}  // namespace
}  // namespace zeroband

int main() try {
  for (int repeat = 0; repeat < 3; ++repeat) zeroband::a_run_with_a_join_and_a_lost_coordinator();
  zeroband::a_busy_data_thread_is_not_taken_for_dead();
  zeroband::two_roots_of_a_broadcast_are_an_error();
  return boost::report_errors();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
