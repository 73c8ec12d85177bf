// A DiLoCo script's own count of its steps, against which its schedule is checked: when rounds
// begin and land, and how many steps lie behind each.
#pragma once

#include "protocol/operation.h"

namespace zeroband::simulation {

class Timetable {
 public:
  Timetable() = default;
  explicit Timetable(const Policy& policy);

  // Of the next round, or the one in flight.
  [[nodiscard]] RoundPlan fragments() const;
  // Of the round in flight.
  [[nodiscard]] uint64_t weight() const { return in_flight_.value(); }
  [[nodiscard]] bool all_sent() const { return std::ranges::max(unsent_) == 0; }

  // A tuned run's rounds follow its plans, and not the policy.
  void follow(const RoundPlan& plan) { plan_ = plan; }
  void on_step();
  void on_begin(const Operation& operation, bool overlapped, bool closing);
  // The round that a revision took the place of.
  void on_begin_again(const Operation& operation, bool at_total);
  void on_probe();
  void on_wait(bool closing) const;
  // `pace` is the one that this island measured for the round, or 0.
  void on_round(const Outcome& outcome, double pace);
  // `starts_over`: the island has taken a state that its steps do not follow from.
  void on_join(const Outcome& outcome, bool starts_over);
  // The round in flight is lost, or is a checkpoint's that cannot be sent again.
  void drop_round() { in_flight_.reset(); }
  void take_back_round();
  // The round in flight has gone on without them.
  void keep_steps();
  // The island has caught up, and counts from here.
  void start_gap();
  // The weights are the anchor again.
  void forget_steps();

 private:
  [[nodiscard]] uint64_t gap() const;
  [[nodiscard]] uint64_t steps_in(double seconds, double pace) const;
  void move_to(const StateVersion& state, bool may_displace);
  void send(const Operation& operation);
  void give_back(uint64_t weight);

  Policy policy_;
  RoundPlan plan_;
  uint64_t round_ = 0;
  std::vector<uint64_t> unsent_;  // Steps, by fragment.
  uint64_t since_round_ = 0;
  uint64_t timed_gap_ = 0;  // 0 until the island knows its pace.
  std::optional<uint64_t> in_flight_;
  uint64_t steps_in_flight_ = 0;
  bool overlapped_ = false;
  bool displaced_ = false;
};

}  // namespace zeroband::simulation
