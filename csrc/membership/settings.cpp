#include "membership/settings.h"

#include <set>
#include <sstream>

namespace zeroband {
namespace {

// ZEROBAND_TUNE also names what the tuner leaves alone, as in "auto but for CODEC, OVERLAP".
std::set<std::string> words_of_tune(std::string value, std::span<const Setting> amended) {
  std::ranges::replace(value, ',', ' ');
  std::istringstream text(value);
  std::set<std::string> words;
  for (std::string word; text >> word;) {
    const bool is_amended = std::ranges::count(amended, "ZEROBAND_" + word, &Setting::name) != 0;
    if (word != "but" && word != "for" && !is_amended) words.insert(word);
  }
  return words;
}

bool is_overruled(const Setting& run, const std::string& own, std::span<const Setting> amended) {
  if (run.name == "ZEROBAND_TUNE") {
    return words_of_tune(own, amended) == words_of_tune(run.value, amended);
  }
  return std::ranges::count(amended, run.name, &Setting::name) != 0;
}

}  // namespace

std::string settings_difference(const std::vector<Setting>& newcomer,
                                const std::vector<Setting>& run, std::span<const Setting> amended) {
  for (const Setting& theirs : run) {
    const auto ours = std::ranges::find(newcomer, theirs.name, &Setting::name);
    const auto value = ours == newcomer.end() ? "unset" : std::string_view(ours->value);
    if (value != theirs.value && !is_overruled(theirs, std::string(value), amended)) {
      return theirs.name + " is " + std::string(value) + " here and " + theirs.value +
             " in the run";
    }
  }
  return "";
}

std::string terms_difference(const Offer& newcomer, const RunTerms& run, bool same_model,
                             std::span<const Setting> amended) {
  std::string difference = settings_difference(newcomer.settings, run.settings, amended);
  // The hardware includes how the model lies on it, so another model is first put right.
  if (!difference.empty() || !same_model || newcomer.hardware == run.hardware) return difference;
  const auto shown = [](const std::string& hardware) {
    return hardware.empty() ? "no condition on its hardware" : hardware;
  };
  return "it has " + shown(newcomer.hardware) + ", and the run has " + shown(run.hardware);
}

}  // namespace zeroband
