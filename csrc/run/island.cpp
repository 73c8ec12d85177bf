#include "run/island.h"

#include <unistd.h>

#include <iostream>
#include <thread>

#include "net/gate.h"
#include "run/channel.h"
#include "run/engine.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr Time kTimeToSayGoodbye = 1s;
constexpr auto kClosed = "this island has left the run";

std::vector<Socket> adopt(const std::vector<int>& listeners) {
  std::vector<Socket> sockets;
  sockets.reserve(listeners.size());
  for (const int descriptor : listeners) sockets.push_back(Socket::listening(descriptor));
  return sockets;
}

}  // namespace

struct Island::Loops {
  Loops(const IslandConfig& config, const Access& access, Board& board)
      : security(access.token, access.insecure),
        control("zb-control", [this](const std::string& error) { fail(error); }),
        data("zb-data", [this](const std::string& error) { fail(error); }) {
    const Position position{config.profile.id, config.rank, config.siblings};
    // Within one task of the control loop, so that nothing reaches the channel before it exists.
    control.call([&] {
      data.call([&] {
        engine.emplace(data, security, position, config.profile, board,
                       [this](RankMessage message) {
                         control.post([this, message = std::move(message)]() mutable {
                           channel->tell_leader(std::move(message));
                         });
                       });
      });
      channel = open_channel(control, security, config,
                             [this](Directive directive) { direct(std::move(directive)); });
      gate.emplace(control, security, adopt(access.listeners),
                   [this](Opened opened) { admit(std::move(opened)); });
    });
  }

  ~Loops() {
    control.stop();
    data.stop();
  }

  template <class Task>
  void on_engine(Task task) {
    data.post([this, task = std::move(task)]() mutable { task(engine.value()); });
  }

  void on_member(std::function<void(Member&)> change) {
    control.post([this, change = std::move(change)] { channel->update_member(change); });
  }

  void direct(Directive directive) {
    if (std::holds_alternative<Halt>(directive)) control.post([this] { leave(); });
    on_engine([directive = std::move(directive)](Engine& target) mutable {
      target.on_directive(std::move(directive));
    });
  }

  void admit(Opened opened) {
    if (opened.greeting.purpose <= Purpose::channel) return channel->accept(opened);
    on_engine(
        [opened = std::move(opened)](Engine& target) mutable { target.accept(std::move(opened)); });
  }

  void leave() {
    gate.reset();
    channel->leave();
  }

  void fail(const std::string& error) { direct(Halt{"zeroband failed: " + error}); }

  Security security;
  Loop control;
  Loop data;
  std::optional<Engine> engine;
  std::unique_ptr<Channel> channel;
  std::optional<Gate> gate;
};

Island::Island(const IslandConfig& config, const Access& access)
    : config_(config),
      process_(getpid()),
      loops_(std::make_unique<Loops>(config, access, board_)) {}

Island::~Island() {
  close();
  // In a forked child the threads do not exist, and the sockets have been let go already.
  static_cast<void>(loops_.release());  // NOLINT(bugprone-unused-return-value)
}

void Island::close() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  if (!loops_) return;
  loops_->control.call([&] { loops_->leave(); });
  loops_->data.call([&] { loops_->engine.value().on_directive(Halt{kClosed}); });
  // The last commit must reach the others before the sockets go.
  const Time deadline = clock_now() + kTimeToSayGoodbye;
  for (bool drained = false; !drained && clock_now() < deadline;) {
    loops_->control.call([&] { drained = loops_->channel->drained(); });
    if (!drained) std::this_thread::sleep_for(2ms);
  }
  loops_.reset();
}

template <class Task>
bool Island::with_loops(Task task) {
  if (getpid() != process_) return false;
  const std::scoped_lock lock(mutex_);
  if (loops_) task(*loops_);
  return loops_ != nullptr;
}

void Island::claim_index(int32_t index) {
  with_loops([&](Loops& loops) { loops.on_member([index](Member& m) { m.claim_index(index); }); });
}

void Island::prepare_for_calls() {
  with_loops([](Loops& loops) {
    loops.on_engine([](Engine& engine) { engine.prepare_for_calls(); });
    loops.on_member([](Member& member) { member.want_in(); });
  });
}

void Island::attach(std::shared_ptr<OuterState> state, Lineage lineage, bool adaptable) {
  state->set_id(lineage.id);
  with_loops([&](Loops& loops) {
    loops.on_engine([state, lineage](Engine& engine) { engine.attach(state, lineage); });
    loops.on_member([holding = state->holding(), lineage, adaptable](Member& member) {
      Offer offer = holding->offer;
      offer.adaptable = adaptable;
      member.offer(std::move(offer), lineage);
    });
  });
}

std::shared_ptr<Ticket> Island::submit(Job job) {
  const auto ticket = job.ticket = std::make_shared<Ticket>();
  const bool open = with_loops([&](Loops& loops) {
    loops.on_engine(
        [job = std::move(job)](Engine& engine) mutable { engine.submit(std::move(job)); });
  });
  if (!open) ticket->complete({.outcome = {.error = kClosed}});
  return ticket;
}

std::shared_ptr<Ticket> Island::call(Call call) {
  Operation operation{OpKind::call, call.signature(), call.contributes() ? 1U : 0U};
  operation.yields = !call.purpose.empty();
  return submit({.operation = std::move(operation), .call = std::move(call)});
}

std::shared_ptr<Ticket> Island::begin(Operation operation, ShardArrays weights, Id digest) {
  return submit(
      {.operation = std::move(operation), .weights = std::move(weights), .digest = digest});
}

void Island::provide_snapshot(std::shared_ptr<Ticket> ticket, Buffer snapshot) {
  with_loops([&](Loops& loops) {
    loops.on_engine([ticket = std::move(ticket), snapshot = std::move(snapshot)](Engine& engine) {
      engine.provide_snapshot(ticket, snapshot);
    });
  });
}

void Island::set_figures(Figures figures) {
  with_loops(
      [&](Loops& loops) { loops.on_engine([figures](Engine& e) { e.set_figures(figures); }); });
}

struct StandaloneCoordinator::Parts {
  Parts(NodeConfig config, const Access& access)
      : security(access.token, access.insecure),
        loop("zb-control",
             [](const std::string& error) { std::cerr << "zeroband failed: " << error << '\n'; }),
        node(std::move(config), std::nullopt, clock_now()) {
    loop.call([&] {
      switchboard.emplace(loop, security, node, [] {});
      gate.emplace(loop, security, adopt(access.listeners), [this](Opened opened) {
        if (opened.greeting.purpose != Purpose::control) return;
        switchboard.value().accept(std::move(opened.stream));
      });
    });
  }
  ~Parts() { loop.stop(); }

  Security security;
  Loop loop;
  Node node;
  std::optional<Switchboard> switchboard;
  std::optional<Gate> gate;
};

StandaloneCoordinator::StandaloneCoordinator(const std::string& run, const std::string& address,
                                             Id id, Time heartbeat_timeout, const Access& access)
    : parts_(std::make_unique<Parts>(
          NodeConfig{.run = run,
                     .self = {.id = id, .name = address, .address = address, .standalone = true},
                     .holds_seed = true,
                     .heartbeat_timeout = heartbeat_timeout,
                     .serves_any_run = run.empty()},
          access)) {}

StandaloneCoordinator::~StandaloneCoordinator() = default;

}  // namespace zeroband
