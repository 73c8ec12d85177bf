#pragma once

#include <cstdint>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace zeroband {

// A well-formed input for each parser.
std::vector<std::string> fuzz_seeds();

}  // namespace zeroband
