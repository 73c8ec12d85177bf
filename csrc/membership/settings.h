// Compares what must be equal throughout a run. Each answer is in words, and empty if all is equal.
#pragma once

#include "protocol/control.h"

namespace zeroband {

std::string settings_difference(const std::vector<Setting>& newcomer,
                                const std::vector<Setting>& run);

// What an offer must have in common with the run, apart from the model.
struct RunTerms {
  std::vector<Setting> settings;
  std::string hardware;
};

std::string terms_difference(const Offer& newcomer, const RunTerms& run, bool same_model);

}  // namespace zeroband
