#include "transport/loop.h"

#include <netinet/in.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "base/thread.h"

namespace zeroband {

namespace asio = boost::asio;
using boost::system::error_code;

namespace {

SocketAddress to_address(const asio::ip::tcp::endpoint& endpoint) {
  SocketAddress address{.length = static_cast<socklen_t>(endpoint.size())};
  std::memcpy(&address.storage, endpoint.data(), endpoint.size());
  return address;
}

struct Lookup {
  std::vector<SocketAddress> found;
  std::string error;
};

Lookup look_up(const std::string& host, const std::string& port) {
  asio::io_context context;
  error_code error;
  Lookup lookup;
  for (const auto& entry : asio::ip::tcp::resolver(context).resolve(
           host, port, asio::ip::tcp::resolver::numeric_service, error)) {
    lookup.found.push_back(to_address(entry.endpoint()));
  }
  if (error) lookup.error = "the name does not resolve: " + error.message();
  return lookup;
}

}  // namespace

Time clock_now() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return Time((now.tv_sec * 1000) + (now.tv_nsec / 1'000'000));
}

bool SocketAddress::is_loopback() const {
  asio::ip::tcp::endpoint endpoint;
  std::memcpy(endpoint.data(), &storage, std::min<size_t>(length, endpoint.capacity()));
  const auto ip = endpoint.address();
  return ip.is_v6() && ip.to_v6().is_v4_mapped()
             ? asio::ip::make_address_v4(asio::ip::v4_mapped, ip.to_v6()).is_loopback()
             : ip.is_loopback();
}

struct Loop::Impl {
  // Through this, a thread that may outlive the loop posts to it.
  struct Inbox {
    std::mutex mutex;
    Loop* loop = nullptr;  // Null once that has stopped.
  };

  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> guard{context.get_executor()};
  std::map<std::string, std::vector<Resolved>> lookups;  // Who waits for each address.
  std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
  std::thread thread;
};

Loop::Loop(const std::string& thread_name, ErrorHandler on_error)
    : impl_(std::make_unique<Impl>()) {
  impl_->inbox->loop = this;
  impl_->thread = std::thread([this, thread_name, on_error = std::move(on_error)] {
    set_up_thread(thread_name);
    while (!impl_->context.stopped()) {
      try {
        impl_->context.run();
      } catch (const std::exception& error) {
        on_error(error.what());
      }
    }
  });
}

Loop::~Loop() { stop(); }

void Loop::stop() {
  impl_->context.stop();
  if (impl_->thread.joinable()) impl_->thread.join();
  const std::scoped_lock lock(impl_->inbox->mutex);
  impl_->inbox->loop = nullptr;
}

void Loop::post(Task task) { asio::post(impl_->context, std::move(task)); }

void Loop::call(const Task& task) {
  auto packaged = std::make_shared<std::packaged_task<void()>>(task);
  auto done = packaged->get_future();
  post([packaged] { (*packaged)(); });
  done.get();
}

std::pair<std::string, std::string> split_address(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return {host, colon == std::string::npos ? "" : address.substr(colon + 1)};
}

void Loop::resolve(const std::string& address, Resolved done) {
  const auto [host, port] = split_address(address);
  error_code not_numeric;
  const auto ip = asio::ip::make_address(host, not_numeric);
  if (!not_numeric) {
    const auto number = static_cast<uint16_t>(std::strtoul(port.c_str(), nullptr, 10));
    post([done = std::move(done), found = to_address({ip, number})] { done({found}, ""); });
    return;
  }
  std::vector<Resolved>& waiting = impl_->lookups[address];
  waiting.push_back(std::move(done));
  if (waiting.size() > 1) return;
  // A lookup can hang for many seconds, as where only a proxy knows outside names. With a thread of
  // its own, it holds up neither the lookup of the proxy's name nor the end of the loop.
  std::thread([inbox = impl_->inbox, address, name = host, service = port] {
    Lookup lookup = look_up(name, service);
    const std::scoped_lock lock(inbox->mutex);
    if (inbox->loop == nullptr) return;
    inbox->loop->post([impl = inbox->loop->impl_.get(), address, lookup = std::move(lookup)] {
      const auto entry = impl->lookups.extract(address);
      for (const Resolved& each : entry.mapped()) each(lookup.found, lookup.error);
    });
  }).detach();
}

struct Timer::Impl {
  asio::steady_timer timer;
  Time period;
  Loop::Task task;

  static void arm(const std::shared_ptr<Impl>& self) {
    self->timer.expires_after(self->period);
    self->timer.async_wait([weak = std::weak_ptr(self)](const error_code&) {
      if (const auto alive = weak.lock()) {
        arm(alive);
        alive->task();
      }
    });
  }
};

Timer::Timer(Loop& loop, Time period, Loop::Task task)
    : impl_(std::make_shared<Impl>(
          Impl{asio::steady_timer(loop.impl_->context), period, std::move(task)})) {
  Impl::arm(impl_);
}

Timer::~Timer() = default;

struct DescriptorWatch::Impl {
  asio::posix::stream_descriptor descriptor;

  static void wait(const std::shared_ptr<Impl>& self, asio::posix::descriptor_base::wait_type type,
                   Loop::Task task) {
    self->descriptor.async_wait(
        type, [weak = std::weak_ptr(self), task = std::move(task)](const error_code&) {
          if (!weak.expired()) task();
        });
  }
};

DescriptorWatch::DescriptorWatch(Loop& loop, int descriptor)
    : impl_(std::make_shared<Impl>(Impl{{loop.impl_->context, descriptor}})) {}

DescriptorWatch::~DescriptorWatch() { impl_->descriptor.release(); }

void DescriptorWatch::when_readable(Loop::Task task) {
  Impl::wait(impl_, asio::posix::descriptor_base::wait_read, std::move(task));
}

void DescriptorWatch::when_writable(Loop::Task task) {
  Impl::wait(impl_, asio::posix::descriptor_base::wait_write, std::move(task));
}

}  // namespace zeroband
