// Makes a TCP connection to an address: directly if it can, and else through the HTTP proxy.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "transport/http_proxy.h"
#include "transport/stream.h"

namespace zeroband {

// The addresses that have answered without the proxy. When one of these refuses, that is no
// firewall: its process has gone, and the news must not wait for a proxy that may never answer.
class DirectAddresses {
 public:
  void add(const std::string& address);
  // Returns whether to go without the proxy. A failure that lasts may be a firewall's new rule.
  bool note_failure(const std::string& address);

 private:
  std::mutex mutex_;  // All of a process's loops share it.
  std::map<std::string, std::optional<Time>> failing_since_;
};

// How this process reaches others.
struct Network {
  Security security;
  HttpProxy proxy;
  mutable DirectAddresses direct;
};

struct Connected {
  Socket socket;  // Empty on failure.
  bool proxied = false;
  ConnectionError error = ConnectionError::unreachable;
  std::string detail;
};

// Calls `done` once, on the loop and never from within open(), unless it is destroyed first.
class Connector : public std::enable_shared_from_this<Connector> {
 public:
  using Done = std::function<void(Connected)>;

  static std::shared_ptr<Connector> open(Loop& loop, const Network& network,
                                         const std::string& address, bool may_use_proxy, Done done);
  Connector(Loop& loop, const Network& network, std::string address, Done done)
      : loop_(loop), network_(network), address_(std::move(address)), done_(std::move(done)) {}

 private:
  // A name may have several addresses, and one may be a black hole, so all are tried at once.
  struct Candidate {
    Socket socket;
    std::optional<DescriptorWatch> watch;
    bool open = false;
  };

  void connect(const std::vector<SocketAddress>& addresses);
  void on_connected(std::list<Candidate>::iterator candidate);
  void await_peer(std::list<Candidate>::iterator candidate);
  void drop(std::list<Candidate>::iterator candidate, int error);
  void note_failure(int error);
  void on_direct_failure();

  void dial_proxy();
  void ask_proxy(Connected connected);
  void read_response();
  void on_proxy_failure(const std::string& detail);
  void stop_proxy();
  void conclude(Connected result);

  Loop& loop_;
  const Network& network_;
  std::string address_;
  Done done_;
  Connected failure_;
  bool direct_failed_ = false;
  std::list<Candidate> candidates_;

  bool proxy_may_help_ = false;       // It serves the address, and has not failed.
  std::optional<Timer> proxy_timer_;  // Until the proxy's turn, and again after it has failed.
  std::shared_ptr<Connector> to_proxy_;
  std::optional<Stream> tunnel_;
  std::optional<DescriptorWatch> tunnel_watch_;
  std::string response_;
  std::string proxy_failure_;
};

}  // namespace zeroband
