// The vocabulary of every other folder.
#pragma once

#include <chrono>
#include <cstdint>
#include <stdexcept>

namespace zeroband {

using Id = uint64_t;  // Random or hashed; 0 means none.
using Time = std::chrono::milliseconds;

// The other end or the network failed. Never a fault of this process.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class ConnectionError : uint8_t {
  unreachable,  // The connection ended, or could not be made.
  no_server,    // The machine is there and nothing listens.
  rejected,     // What listens has another token or version, or is another program.
};

// For std::visit.
template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace zeroband
