// Control messages as JSON, which is also how Python and the core describe things to each other.
#pragma once

#include <string>
#include <string_view>

#include "membership/leader.h"
#include "run/board.h"

namespace zeroband {

struct IslandConfig {
  std::string run;
  Profile profile;
  int32_t index_wish = -1;
  uint32_t rank = 0;
  std::vector<std::string> siblings;
  std::vector<std::string> seeds;
  bool holds_seed = false;
};

// Defined for the types listed at the end of wire.cpp.
template <class T>
std::string to_json(const T& value);

// Throws PeerError on anything but a whole, well-formed T.
template <class T>
T from_json(std::string_view text);

}  // namespace zeroband
