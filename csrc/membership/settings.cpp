#include "membership/settings.h"

namespace zeroband {

std::string settings_difference(const std::vector<Setting>& newcomer,
                                const std::vector<Setting>& run) {
  for (const Setting& theirs : run) {
    const auto ours = std::ranges::find(newcomer, theirs.name, &Setting::name);
    const auto value = ours == newcomer.end() ? "unset" : std::string_view(ours->value);
    if (value != theirs.value) {
      return theirs.name + " is " + std::string(value) + " here and " + theirs.value +
             " in the run";
    }
  }
  return "";
}

std::string terms_difference(const Offer& newcomer, const RunTerms& run, bool same_model) {
  std::string difference = settings_difference(newcomer.settings, run.settings);
  // The hardware includes how the model lies on it, so another model is first put right.
  if (!difference.empty() || !same_model || newcomer.hardware == run.hardware) return difference;
  const auto shown = [](const std::string& hardware) {
    return hardware.empty() ? "no condition on its hardware" : hardware;
  };
  return "it has " + shown(newcomer.hardware) + ", and the run has " + shown(run.hardware);
}

}  // namespace zeroband
