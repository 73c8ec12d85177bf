#pragma once

#include <stdexcept>

namespace zeroband::simulation {

class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Violation(otherwise);
}

}  // namespace zeroband::simulation
