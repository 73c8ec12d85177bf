// An event loop on a thread of its own. Asio stays behind this header to keep builds short.
// Apart from post() and call(), everything that uses a loop runs on its thread.
#pragma once

#include <sys/socket.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/types.h"

namespace zeroband {

// Milliseconds on a clock that keeps counting while the process or the machine is stopped.
Time clock_now();

// The host and the port of host:port or [host]:port.
std::pair<std::string, std::string> split_address(const std::string& address);

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  [[nodiscard]] const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] bool is_loopback() const;
};

class Loop {
 public:
  using Task = std::function<void()>;
  using Resolved = std::function<void(std::vector<SocketAddress>, std::string error)>;
  using ErrorHandler = std::function<void(const std::string&)>;

  // `on_error` gets any exception that escapes a task.
  Loop(const std::string& thread_name, ErrorHandler on_error);
  ~Loop();

  void post(Task task);
  // Runs the task on the loop and waits for it.
  void call(const Task& task);
  // Joins the thread. Tasks posted from then on are dropped.
  void stop();
  void resolve(const std::string& address, Resolved done);

 private:
  friend class Timer;
  friend class DescriptorWatch;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Runs a task periodically, until destroyed.
class Timer {
 public:
  Timer(Loop& loop, Time period, Loop::Task task);
  ~Timer();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// One-shot readiness callbacks for a descriptor that outlives this object. None runs after it.
class DescriptorWatch {
 public:
  DescriptorWatch(Loop& loop, int descriptor);
  ~DescriptorWatch();

  void when_readable(Loop::Task task);
  void when_writable(Loop::Task task);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace zeroband
