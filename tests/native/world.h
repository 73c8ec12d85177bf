// A simulated network of sites, each running the real membership code.
//
// The data plane is a model: a state is one number, and a round hashes it with what each island
// contributed. Two islands with the same state id must have the same number.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <set>
#include <stdexcept>

#include "membership/node.h"

namespace zeroband::simulation {

using namespace std::chrono_literals;

constexpr Time kTick = 50ms;
constexpr Time kHeartbeat = 800ms;

class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* promise) {
  if (!holds) throw Violation(promise);
}

struct Checkpoint {
  Lineage state;
  Id value = 0;
  int32_t index = -1;
  size_t parameters = 1;
};

class World;

// One launch of an island's script, or of a standalone coordinator.
class Site {
 public:
  Site(World& world, size_t slot, const std::optional<Checkpoint>& checkpoint);

  void tick();
  // Carries out what the node has asked for.
  void pump();
  [[nodiscard]] Checkpoint checkpoint() const;
  [[nodiscard]] bool frozen() const;

  size_t slot;
  Id id;
  std::optional<Node> node;
  ConnectionId last_visitor = 0;
  Time frozen_until{};
  Time training_until{};

  Lineage state;
  Id value = 0;
  int32_t index = -1;
  size_t parameters = 1;
  bool joined = false;
  bool finished = false;
  std::string halted;
  View view;
  uint64_t adoptions = 0;
  uint64_t full_commits = 0;  // Running, with every island in them.
  Id last_ballot = 0;
  std::optional<Operation> operation;
  std::optional<Fetch> fetch;

 private:
  // What the script submits next, apart from calls.
  enum class Stage : uint8_t { offer, round, poll };

  void submit();
  Operation next_operation();
  void exchange();
  void download();
  void watch_links();
  void on_start(const Start& start);
  void on_adopt(const Lineage& adopted);
  void on_finish(const Outcome& outcome);
  void check_commit(const Outcome& outcome);
  void conform(const Outcome& outcome);
  void revise(const Outcome& outcome);
  void rebuild(size_t count, Id new_values);
  [[nodiscard]] bool hears_from(const Site& other) const;

  World& world_;
  Start start_;
  std::vector<Place> parties_;
  std::map<Id, uint64_t> received_;  // Weights, by island.
  bool voted_ = false;
  std::deque<Operation> calls_;  // Due before the next round.
  Stage stage_ = Stage::offer;
  size_t wanted_ = 0;  // Parameters, after the revision that is under way.
  bool has_steps_ = false;
  Checkpoint before_revision_;
  int download_ticks_ = 0;
  Id downloaded_ = 0;
  std::map<Id, Time> linked_at_;
};

struct Conditions {
  size_t islands = 3;
  uint32_t min_islands = 2;
  bool standalone = false;  // It has the slot after the islands'.
  bool rounds = true;
  bool calls = false;
  bool yielding_calls = false;
  bool revisions = false;
  uint64_t total_steps = 0;
  bool pause_for_joins = false;
  Time longest_delay = 20ms;
  Time round_timeout = 10min;
  int download_ticks = 4;
  std::set<size_t> dial_out_only;
  bool verbose = false;
};

class World {
 public:
  World(uint64_t seed, Conditions given);

  void launch(size_t slot, const std::optional<Checkpoint>& checkpoint = std::nullopt);
  // A killed process's connections are closed by its kernel; after a power cut they fall silent.
  void crash(size_t slot, bool power_cut = false);
  void leave(size_t slot);
  void block(size_t from, size_t to) { blocked_.emplace(from, to); }
  void split(const std::set<size_t>& side);
  void heal() { blocked_.clear(); }

  void tick();
  void run_for(Time duration);
  void run_until(const std::function<bool()>& done, const char* otherwise, Time limit = 40s);
  // Until every island has been in this many commits that all of them were in.
  void converge(uint64_t wanted = 3);

  void act(Site& site, Action action);
  [[nodiscard]] bool passes(size_t from, size_t to) const { return !blocked_.contains({from, to}); }
  [[nodiscard]] bool linked(const Site& a, const Site& b) const;
  [[nodiscard]] Site* find(Id island) const;
  [[nodiscard]] size_t living() const;
  uint64_t random(uint64_t below) { return generator_() % below; }
  void say(size_t slot, const std::string& text) const;

  static std::string name_of(size_t slot) { return "s" + std::to_string(1000 + slot); }

  Conditions conditions;
  Time now = 1h;
  Time last_request = Time::max();  // No island asks for a revision after this.
  std::vector<std::unique_ptr<Site>> sites;
  std::map<Id, Id> values;                // By state id.
  std::map<Id, std::vector<Id>> commits;  // Contributors, by ballot.
  uint64_t messages = 0;
  uint64_t missed_ends = 0;  // Islands that halted because the final model was gone.
  // Sees each message as it is sent; false drops it.
  std::function<bool(size_t from, const Message&)> tap;

 private:
  struct Packet {
    Time due;
    std::optional<Message> message;
  };
  struct End {
    size_t slot = 0;
    Id launch = 0;  // 0 until the connection has been accepted.
    ConnectionId id = 0;
    bool closed = false;
    std::deque<Packet> outbox;
  };
  using Connection = std::array<End, 2>;  // The dialler first.

  [[nodiscard]] Site* owner(const End& end) const;
  void establish(Connection& connection);
  void deliver(End& from, End& to);

  std::mt19937_64 generator_;
  std::set<std::pair<size_t, size_t>> blocked_;
  std::list<Connection> connections_;
  std::map<std::pair<Id, ConnectionId>, End*> ends_;
};

// scenarios.cpp: stories about particular promises. Each throws Violation.
struct Scenario {
  const char* name;
  void (*run)(uint64_t seed, bool verbose);
};
std::vector<Scenario> scenarios();

}  // namespace zeroband::simulation
