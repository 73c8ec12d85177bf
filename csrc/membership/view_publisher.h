// Makes the View from the roster, numbers its attempts, and sends it to whoever lacks it.
#pragma once

#include "membership/roster.h"

namespace zeroband {

class ViewPublisher {
 public:
  explicit ViewPublisher(Id salt) : view_{.salt = salt} {}

  // Takes the roster's events and its wish for a new attempt. True if the view has changed.
  bool publish(Roster& roster, const CoordinatorInfo& coordinator, Outbox& outbox);

  // Islands count these themselves, so neither needs a view to be sent.
  void count_commit(const StateVersion& committed) { view_.count_commit(committed); }
  void count_concurrent_commit() { view_.turn += 1; }

  [[nodiscard]] const View& view() const { return view_; }

 private:
  void choose_layouts(Roster& roster);
  [[nodiscard]] View describe(const Roster& roster, const CoordinatorInfo& coordinator) const;
  void number(View& next, const Roster& roster) const;
  void send(IslandRecord& island, Outbox& outbox) const;

  View view_;
  std::shared_ptr<const Layouts> layouts_ = std::make_shared<Layouts>();
};

}  // namespace zeroband
