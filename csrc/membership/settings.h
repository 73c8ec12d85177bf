// Compares what must be equal throughout a run. Each answer is in words, and empty if all is equal.
// `amended` settings are the run's own, so what an island says of them does not matter.
#pragma once

#include "protocol/control.h"

namespace zeroband {

std::string settings_difference(const std::vector<Setting>& newcomer,
                                const std::vector<Setting>& run, std::span<const Setting> amended);

// What an offer must have in common with the run, apart from the model.
struct RunTerms {
  std::vector<Setting> settings;
  std::string hardware;
};

std::string terms_difference(const Offer& newcomer, const RunTerms& run, bool same_model,
                             std::span<const Setting> amended);

}  // namespace zeroband
