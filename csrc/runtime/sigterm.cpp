#include "runtime/sigterm.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <list>
#include <mutex>
#include <utility>

#include "transport/loop.h"

namespace zeroband {
namespace {

using SignalAction = struct sigaction;

constexpr int kGoodbyeMilliseconds = 500;
constexpr int kDelayMilliseconds = 20'000;

// All that the handler touches is atomic and lock-free.
struct SigtermState {
  std::atomic<const SignalAction*> displaced = nullptr;
  std::atomic<Time::rep> came_at = -1;
  std::atomic<int> listeners = 0;
  std::atomic<int> delays = 0;
  std::atomic<pid_t> process = 0;  // A forked child inherits the handler, but no listener.
  std::atomic<bool> fatal = false;
  std::atomic<bool> handling = false;
};
constinit SigtermState sigterm;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void wait_for_none(const std::atomic<int>& count, int milliseconds) {
  if (getpid() != sigterm.process) return;
  for (int waited = 0; waited < milliseconds && count > 0; ++waited) poll(nullptr, 0, 1);
}

void on_sigterm(int number, siginfo_t* info, void* context) {
  if (sigterm.handling.exchange(true)) return;  // The displaced handler has called back.
  note_sigterm();
  const SignalAction& next = *sigterm.displaced;
  if (next.sa_handler == SIG_DFL) {
    sigterm.fatal = true;
    wait_for_none(sigterm.listeners, kGoodbyeMilliseconds);
    wait_for_none(sigterm.delays, kDelayMilliseconds);
    sigaction(number, &next, nullptr);
    static_cast<void>(raise(number));
  } else if ((next.sa_flags & SA_SIGINFO) != 0) {
    next.sa_sigaction(number, info, context);
  } else {
    next.sa_handler(number);
  }
  sigterm.handling = false;
}

}  // namespace

void note_sigterm() { sigterm.came_at = clock_now().count(); }

Time latest_sigterm() { return Time(sigterm.came_at); }

void watch_sigterm() {
  static std::mutex mutex;
  // Never freed: the handler may be reading one, even while the process exits.
  static auto& actions = *new std::list<SignalAction>;
  const std::scoped_lock lock(mutex);
  SignalAction present{};
  sigaction(SIGTERM, nullptr, &present);
  if (present.sa_sigaction == on_sigterm || present.sa_handler == SIG_IGN) return;
  // These flags mark a library's handler that calls the one before it, which is ours already.
  const bool chains = (present.sa_flags & (SA_SIGINFO | SA_NODEFER)) != 0;
  if (chains && present.sa_handler != SIG_DFL && !actions.empty()) return;
  auto known = std::ranges::find_if(actions, [&](const SignalAction& each) {
    return each.sa_handler == present.sa_handler && each.sa_flags == present.sa_flags;
  });
  if (known == actions.end()) known = actions.insert(known, present);
  sigterm.displaced = &*known;
  present.sa_sigaction = on_sigterm;
  present.sa_flags |= SA_SIGINFO;
  sigaction(SIGTERM, &present, nullptr);
}

SigtermDelay::SigtermDelay() { ++sigterm.delays; }

SigtermDelay::~SigtermDelay() { --sigterm.delays; }

SigtermListener::SigtermListener() : made_(clock_now()) {
  if (sigterm.process.exchange(getpid()) != getpid()) sigterm.listeners = sigterm.delays = 0;
  ++sigterm.listeners;
}

std::optional<Time> SigtermListener::latest() const {
  const Time came_at = latest_sigterm();
  return came_at >= made_ ? std::optional(came_at) : std::nullopt;
}

bool SigtermListener::is_fatal() { return sigterm.fatal; }

void SigtermListener::release() {
  if (!std::exchange(released_, true)) --sigterm.listeners;
}

}  // namespace zeroband
