#pragma once

#include <cstdint>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace zeroband {

// A well-formed input for each parser.
std::vector<std::string> fuzz_seeds();

// In fuzz_data.cpp. The first returns whether the frames completed a round, a call or a download.
bool feed_data_frames(std::string_view input);
std::vector<std::string> data_frame_seeds();

}  // namespace zeroband
