#pragma once

#include <string>
#include <vector>

#include "transport/connector.h"

namespace zeroband {

// Where a process accepts connections, from whom, and how it dials.
struct Access {
  std::vector<int> listeners;  // Bound and listening. They become the callee's.
  std::string token;
  bool insecure = false;
  HttpProxy proxy;

  [[nodiscard]] Network network() const { return {{token, insecure}, proxy}; }
  [[nodiscard]] std::vector<Socket> take_listeners() const {
    std::vector<Socket> sockets;
    sockets.reserve(listeners.size());
    for (const int descriptor : listeners) sockets.push_back(Socket::listening(descriptor));
    return sockets;
  }
};

}  // namespace zeroband
