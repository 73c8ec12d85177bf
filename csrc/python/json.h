// The records that Python and the core pass to each other, as JSON with every field written.
#pragma once

#include <string>
#include <string_view>

namespace zeroband::python {

// Both are defined for the types listed in json.cpp.
template <class T>
std::string to_json(const T& value);
template <class T>
T from_json(std::string_view text);

}  // namespace zeroband::python
