#include "runtime/session.h"

#include <unistd.h>

#include <thread>

#include "base/worker_pool.h"
#include "runtime/channel_client.h"
#include "runtime/channel_server.h"
#include "runtime/export_listener.h"
#include "runtime/heartbeat_repeater.h"
#include "runtime/sigterm.h"
#include "transport/acceptor.h"
#include "transport/relay.h"
#include "transport/tcp_transport.h"

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr Time kTimeToSayGoodbye = 1s;
constexpr Time kSigtermPeriod = 50ms;
constexpr auto kClosed = "this island has left the run";

class WorkOfCall final : public PendingCall {
 public:
  explicit WorkOfCall(std::shared_ptr<Work> work) : work_(std::move(work)) {}

  CallOutcome wait() override {
    while (work_->wait_for(1h) != Work::Status::done) {
    }
    const Outcome& outcome = work_->result().outcome;
    CallOutcome result{.error = outcome.error.text};
    for (const Contributor& each : outcome.contributors) {
      result.islands.push_back({each.id, each.name, each.ranks});
    }
    return result;
  }

 private:
  std::shared_ptr<Work> work_;
};

}  // namespace

// The two loops, what runs on each, and the messages between them.
class Session::Threads {
 public:
  Threads(const SessionConfig& config, const Access& access, StatusCell& status)
      : status_(status),
        network_(access.network()),
        control_("zb-control", [this](const std::string& error) { fail(error); }),
        data_("zb-data", [this](const std::string& error) { fail(error); }),
        workers_(config.workers, [this](Loop::Task task) { data_.post(std::move(task)); }),
        heartbeats_(config.profile, clock_now()),
        stepper_({config.workers > 0 ? &workers_ : nullptr, Time(config.profile.round_timeout_ms),
                  [this](Checksum part) {
                    on_data_plane([part](DataPlane& plane) { plane.add_to_checksum(part); });
                  },
                  [this](const std::string& error) { fail(error); }}) {
    // Within one task of the control loop, so that nothing reaches the channel before it exists.
    control_.call([&] {
      data_.call([&] { open_data_side(config); });
      open_control_side(config, access);
    });
  }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() {
    control_.stop();
    data_.stop();
  }

  template <class Task>
  void on_data_plane(Task task) {
    data_.post([this, task = std::move(task)]() mutable { task(*data_plane_); });
  }

  void on_island(std::function<void(IslandProtocol&)> change) {
    control_.post([this, change = std::move(change)] { channel_->update_island(change); });
  }

  Stepper& stepper() { return stepper_; }
  ExportListener& exports() { return exports_.value(); }

  void close() {
    control_.call([&] { leave(); });
    data_.call([&] { data_plane_->on_directive(Halt{{kClosed}}); });
    // The last commit must reach the others before the sockets go.
    const Time deadline = clock_now() + kTimeToSayGoodbye;
    for (bool done = false; !done && clock_now() < deadline;) {
      control_.call([&] { done = drained(); });
      if (!done) std::this_thread::sleep_for(2ms);
    }
  }

 private:
  void open_data_side(const SessionConfig& config) {
    transport_.emplace(data_, network_, config.profile.id, config.rank,
                       static_cast<uint32_t>(config.siblings.size()),
                       Time(config.profile.heartbeat_timeout_ms));
    data_plane_.emplace(config, *transport_, workers_, status_, [this](RankMessage message) {
      control_.post([this, message = std::move(message)]() mutable {
        heartbeats_.observe(clock_now(), message);
        channel_->send(std::move(message));
      });
    });
    data_timer_.emplace(data_, DataPlane::kTick, [this] { data_plane_->tick(clock_now()); });
  }

  void open_control_side(const SessionConfig& config, const Access& access) {
    const auto deliver = [this](Directive directive) { direct(std::move(directive)); };
    if (config.rank == 0) {
      channel_ = std::make_unique<ChannelServer>(control_, network_, config, deliver);
    } else {
      channel_ = std::make_unique<ChannelClient>(control_, network_, config, deliver);
    }
    relay_.emplace(control_, network_, [this] { return channel_->coordinator_address(); });
    exports_.emplace(control_, network_, config, status_);
    acceptor_.emplace(
        control_, network_.security, access.take_listeners(),
        [this](Opened opened) { admit(std::move(opened)); }, config.siblings.size() - 1);
    control_timer_.emplace(control_, heartbeats_.period(), [this] {
      if (auto heartbeat = heartbeats_.tick(clock_now())) channel_->send(std::move(*heartbeat));
    });
    sigterm_timer_.emplace(control_, kSigtermPeriod, [this] { heed_sigterm(); });
  }

  void heed_sigterm() {
    const std::optional<Time> latest = sigterm_.latest();
    if (latest && SigtermListener::is_fatal()) {
      leave();
      if (drained()) sigterm_.release();
    } else if (latest != std::exchange(heeded_, latest)) {
      channel_->send(Terminating{});
      status_.post([](Status& status) { status.sigterms += 1; });
    }
  }

  void direct(Directive directive) {
    if (std::holds_alternative<Halt>(directive)) control_.post([this] { leave(); });
    on_data_plane([directive = std::move(directive)](DataPlane& data_plane) mutable {
      data_plane.on_directive(std::move(directive));
    });
  }

  void admit(Opened opened) {
    if (!opened.stream) {
      // An older release cannot say what to do, so this side does, once.
      if (std::exchange(met_other_release_, true)) return;
      return status_.log(event_of(EventKind::refused, "an island was refused: " + opened.detail));
    }
    if (opened.greeting.is_for_relay()) return relay_->accept(opened);
    if (opened.greeting.purpose == Purpose::model) return exports_->accept(opened);
    if (opened.greeting.purpose <= Purpose::channel) return channel_->accept(opened);
    on_data_plane([this, opened = std::move(opened)](const DataPlane& data_plane) mutable {
      if (!data_plane.halted()) transport_->accept(std::move(opened));
    });
  }

  void leave() {
    acceptor_.reset();
    channel_->leave();
  }

  [[nodiscard]] bool drained() const { return channel_->drained() && !relay_->carries_control(); }

  void fail(const std::string& error) { direct(Halt{{"zeroband failed: " + error}}); }

  StatusCell& status_;
  Network network_;
  Loop control_;
  Loop data_;
  WorkerPool workers_;

  std::optional<TcpTransport> transport_;
  std::optional<DataPlane> data_plane_;
  std::optional<Timer> data_timer_;

  std::unique_ptr<RankChannel> channel_;
  std::optional<Relay> relay_;
  std::optional<ExportListener> exports_;
  std::optional<Acceptor> acceptor_;
  HeartbeatRepeater heartbeats_;
  std::optional<Timer> control_timer_;
  SigtermListener sigterm_;
  std::optional<Time> heeded_;
  std::optional<Timer> sigterm_timer_;
  bool met_other_release_ = false;
  Stepper stepper_;
};

Session::Session(SessionConfig config, const Access& access)
    : config_(std::move(config)),
      process_(getpid()),
      threads_(std::make_unique<Threads>(config_, access, status_)) {}

Session::~Session() {
  close();
  // In a forked child the threads do not exist, and the sockets have been let go already.
  static_cast<void>(threads_.release());  // NOLINT(bugprone-unused-return-value)
}

void Session::close() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  if (threads_) threads_->close();
  threads_.reset();
}

// False if the session is closed.
template <class Task>
bool Session::with_threads(Task task) {
  if (getpid() != process_) return false;
  const std::scoped_lock lock(mutex_);
  if (threads_) task(*threads_);
  return threads_ != nullptr;
}

void Session::claim_index(int32_t index) {
  with_threads([&](Threads& threads) {
    threads.on_island([index](IslandProtocol& island) { island.claim_index(index); });
  });
}

void Session::prepare_for_calls() {
  with_threads([](Threads& threads) {
    threads.on_data_plane([](DataPlane& data_plane) { data_plane.prepare_for_calls(); });
    threads.on_island([](IslandProtocol& island) { island.want_in(); });
  });
}

void Session::attach(const std::shared_ptr<Mode>& mode, const StateVersion& version,
                     bool adaptable) {
  mode->seal_as(version.id);  // Here, so that the data thread need not.
  with_threads([&](Threads& threads) {
    threads.on_data_plane([mode, version](DataPlane& plane) { plane.attach(mode, version); });
    threads.on_island([model = mode->model(), version, adaptable](IslandProtocol& island) {
      Offer offer = model->offer;
      offer.adaptable = adaptable;
      island.offer(std::move(offer), version);
    });
  });
}

std::shared_ptr<Work> Session::submit(Request request) {
  const std::shared_ptr<Work> work = request.work;
  const bool open = with_threads([&](Threads& threads) {
    threads.on_data_plane([request = std::move(request)](DataPlane& data_plane) mutable {
      data_plane.submit(std::move(request));
    });
  });
  if (!open) work->complete({.outcome = {.error = {kClosed}}});
  return work;
}

void Session::release(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode, ShardArrays given,
                      ShardArrays out, uint64_t round) {
  with_threads([&](Threads& threads) {
    const auto start = [&threads, work] {
      threads.on_data_plane([work](DataPlane& data_plane) { data_plane.release(work); });
    };
    threads.stepper().preview(start, std::move(work), std::move(mode), std::move(given),
                              std::move(out), round);
  });
}

std::optional<Stepped> Session::step(std::shared_ptr<Work> work, std::shared_ptr<Mode> mode,
                                     ShardArrays out, Time patience) {
  std::optional<Stepped> stepped;
  with_threads([&](Threads& threads) {
    stepped = threads.stepper().step(std::move(work), std::move(mode), std::move(out), patience);
  });
  return stepped;
}

void Session::provide_snapshot(std::shared_ptr<Work> work, Buffer snapshot) {
  with_threads([&](Threads& threads) {
    threads.on_data_plane([work = std::move(work), snapshot = std::move(snapshot)](
                              DataPlane& plane) { plane.provide_snapshot(work, snapshot); });
  });
}

void Session::set_metrics(const Metrics& metrics) {
  with_threads([&](Threads& threads) {
    threads.on_data_plane([metrics](DataPlane& data_plane) { data_plane.set_metrics(metrics); });
  });
}

void Session::add_to_checksum(Checksum part) {
  with_threads([&](Threads& threads) {
    threads.on_data_plane([part](DataPlane& data_plane) { data_plane.add_to_checksum(part); });
  });
}

void Session::announce(Landing landing) {
  with_threads([&](Threads& threads) {
    threads.on_data_plane([landing](DataPlane& data_plane) { data_plane.announce(landing); });
  });
}

std::optional<BlockingStream> Session::take_export() {
  std::optional<BlockingStream> taken;
  with_threads([&](Threads& threads) { taken = threads.exports().take(); });
  return taken;
}

std::vector<IslandRanks> Session::islands() const {
  const std::shared_ptr<const View> view = status_.view();
  std::vector<IslandRanks> present;
  for (const IslandView& each : view->islands) {
    if (each.role == Role::active || each.id == island()) {
      present.push_back({each.id, each.name, static_cast<uint32_t>(each.addresses.size())});
    }
  }
  return present;
}

std::unique_ptr<PendingCall> Session::begin_call(Call call) {
  return std::make_unique<WorkOfCall>(submit(request_for(std::move(call))));
}

}  // namespace zeroband
