// Finds islands whose links connect but keep breaking in use. Dialling alone never shows that,
// and an operation would be redone for ever.
#pragma once

#include <map>
#include <set>

#include "membership/messages.h"

namespace zeroband {

class Breaks {
 public:
  // One outage breaks many connections at once, so the breaks must also span `patience`.
  explicit Breaks(Time patience) : patience_(patience) {}

  void note(Id island, Time now) {
    Streak& streak = streaks_.try_emplace(island, Streak{now}).first->second;
    if (++streak.count >= kTolerated && now - streak.began > patience_) unusable_.insert(island);
  }
  void end_operation() {
    streaks_.clear();
    unusable_.clear();
  }
  [[nodiscard]] const std::set<Id>& unusable() const { return unusable_; }

 private:
  struct Streak {
    Time began;
    size_t count = 0;
  };
  static constexpr size_t kTolerated = 5;

  Time patience_;
  std::map<Id, Streak> streaks_;
  std::set<Id> unusable_;
};

}  // namespace zeroband
