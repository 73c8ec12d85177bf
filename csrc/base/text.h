#pragma once

#include <string>
#include <vector>

namespace zeroband {

// "a", "a and b", "a, b and c"
inline std::string list_of(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += names[i];
  }
  return text;
}

}  // namespace zeroband
