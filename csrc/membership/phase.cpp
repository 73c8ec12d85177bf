#include "membership/phase.h"

namespace zeroband {
namespace {

Role role_after(Phase phase, const Review& facts) {
  if (!facts.eligible) return Role::idle;
  if (is_active(phase) && (facts.holds || is_entering(phase))) return Role::active;
  if (phase == Phase::returning && facts.holds) return Role::active;
  if (!facts.joins && !facts.in_round && !(facts.calls && facts.holds)) {
    return facts.excused ? Role::joining : Role::idle;
  }
  // Its steps since the last round still count, which is worth restarting an operation for.
  if (facts.holds && facts.in_step && !facts.joins) return Role::active;
  if (!facts.layout_in_use && (facts.run_busy || facts.run_donates)) return Role::idle;
  if (facts.run_busy) return Role::joining;
  const bool worth_waiting_for = facts.founder || facts.pauses_run || facts.caught_up;
  return facts.holds || worth_waiting_for ? Role::active : Role::joining;
}

Phase after(Phase phase, const Review& facts) {
  const Role role = role_after(phase, facts);
  if (role == Role::idle) return Phase::connected;
  if (role == Role::joining || facts.cut_off) return Phase::syncing;
  const bool arrives_new = facts.adopted || (phase != Phase::returning && !facts.in_step);
  const bool newcomer = !facts.founder && (is_active(phase) ? is_newcomer(phase) : arrives_new);
  if (facts.holds) return newcomer ? Phase::admitted : Phase::active;
  return newcomer ? Phase::entering : Phase::reentering;
}

Phase after(Phase phase, RunStarted /*event*/) {
  return phase == Phase::connected ? Phase::returning : phase;
}

Phase after(Phase phase, Overdue /*event*/) { return is_active(phase) ? Phase::connected : phase; }

Phase after(Phase phase, StateReplaced /*event*/) {
  if (phase == Phase::entering) return Phase::admitted;
  return phase == Phase::reentering ? Phase::active : phase;
}

Phase after(Phase phase, OperationEnded /*event*/) {
  if (phase == Phase::entering) return Phase::reentering;
  return phase == Phase::admitted ? Phase::active : phase;
}

}  // namespace

Phase next_phase(Phase phase, const PhaseEvent& event) {
  return std::visit([&](const auto& each) { return after(phase, each); }, event);
}

}  // namespace zeroband
