// Passes bytes both ways between two sockets, and holds none of them itself: it takes from one
// socket only what the other has accepted.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "transport/socket.h"

namespace zeroband {

class Splice {
 public:
  // `scratch` is shared by all splices of a loop.
  Splice(Loop& loop, Socket first, Socket second, std::span<std::byte> scratch);
  Splice(const Splice&) = delete;
  Splice& operator=(const Splice&) = delete;

  // Both ends have closed, or they have been silent for so long that they must be gone.
  [[nodiscard]] bool over() const;

 private:
  struct End {
    Socket socket;
    std::optional<DescriptorWatch> watch;
    bool exhausted = false;  // Nothing more will be passed on from it.
  };

  void pump(End& from, End& to);
  void reset_both();

  std::array<End, 2> ends_;
  std::span<std::byte> scratch_;
  Time moved_at_ = clock_now();
};

}  // namespace zeroband
