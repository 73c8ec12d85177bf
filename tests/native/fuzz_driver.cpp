// Drives the fuzz target without libFuzzer.
//   fuzz COUNT           runs that many seeded mutations of well-formed inputs
//   fuzz corpus FOLDER   writes those inputs, for libFuzzer to start from
#include <array>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "fuzz.h"

namespace zeroband {
namespace {

void mutate(std::string& input, std::mt19937_64& dice) {
  static constexpr std::array kNumbers{
      "0", "-1", "7", "2147483647", "4294967295", "18446744073709551615", "1e308", "null", "[]"};
  const size_t at = 1 + (dice() % input.size());
  const size_t digit = input.find_first_of("0123456789", at);
  if (input[0] == 'd' && dice() % 4 != 0) {
    // Binary input keeps its length, and changes most often in its first frame's header.
    input[1 + (dice() % (dice() % 2 == 0 ? std::min<size_t>(70, at) : input.size() - 1))] =
        static_cast<char>(dice() % 2 == 0 ? dice() % 9 : dice());
  } else if (dice() % 4 != 0 && digit != std::string::npos) {
    const size_t length = input.find_first_not_of("0123456789", digit) - digit;
    input.replace(digit, length, kNumbers.at(dice() % kNumbers.size()));
  } else {
    input.replace(at, dice() % 3, dice() % 3, static_cast<char>(dice()));
  }
}

void run(const std::vector<std::string>& words) {
  const auto seeds = fuzz_seeds();
  if (words.at(0) == "corpus") {
    for (size_t i = 0; i < seeds.size(); ++i) {
      std::ofstream(words.at(1) + "/" + std::to_string(i)) << seeds[i];
    }
    return;
  }
  for (uint64_t seed = 0; seed < std::stoull(words[0]); ++seed) {
    std::mt19937_64 dice(seed);
    std::string input = seeds[seed % seeds.size()];
    for (uint64_t changes = 1 + (dice() % 4); changes > 0; --changes) mutate(input, dice);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
  std::cout << words[0] << " inputs passed\n";
}

}  // namespace
}  // namespace zeroband

int main(int count, char** words) try {
  zeroband::run({words + 1, words + count});
  return 0;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
