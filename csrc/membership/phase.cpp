#include "membership/phase.h"

namespace zeroband {
namespace {

bool is_late(Phase phase) { return phase == Phase::late || phase == Phase::late_syncing; }

Role role_after(Phase phase, const Review& facts) {
  if (!facts.eligible) return Role::idle;
  if (is_active(phase) && (facts.holds || is_entering(phase))) return Role::active;
  if (phase == Phase::returning && facts.holds) return Role::active;
  if (!facts.joins && !facts.in_round && !(facts.calls && facts.holds)) return Role::idle;
  // Its steps since the last round still count, which is worth restarting an operation for.
  if (facts.holds && facts.in_step && !facts.joins) return Role::active;
  if (facts.run_busy) return facts.layout_in_use ? Role::joining : Role::idle;
  const bool worth_waiting_for =
      facts.founder || facts.pauses_run || (facts.warm && !is_late(phase));
  return facts.holds || worth_waiting_for ? Role::active : Role::joining;
}

Phase after(Phase phase, const Review& facts) {
  const Role role = role_after(phase, facts);
  if (role == Role::idle) return is_late(phase) ? Phase::late : Phase::connected;
  if (role == Role::joining || facts.cut_off) {
    return is_late(phase) ? Phase::late_syncing : Phase::syncing;
  }
  const bool arrives_new = phase != Phase::returning && !facts.in_step;
  const bool newcomer = !facts.founder && (is_active(phase) ? is_newcomer(phase) : arrives_new);
  if (facts.holds) return newcomer ? Phase::admitted : Phase::active;
  return newcomer ? Phase::entering : Phase::reentering;
}

Phase after(Phase phase, RunStarted /*event*/) {
  return phase == Phase::connected ? Phase::returning : phase;
}

Phase after(Phase phase, Overdue /*event*/) { return is_active(phase) ? Phase::late : phase; }

Phase after(Phase phase, StateReplaced /*event*/) {
  if (phase == Phase::entering) return Phase::admitted;
  return phase == Phase::reentering ? Phase::active : phase;
}

Phase after(Phase phase, OperationEnded /*event*/) {
  switch (phase) {
    case Phase::late:
      return Phase::connected;
    case Phase::late_syncing:
      return Phase::syncing;
    case Phase::entering:
      return Phase::reentering;
    case Phase::admitted:
      return Phase::active;
    default:
      return phase;
  }
}

}  // namespace

Phase next_phase(Phase phase, const PhaseEvent& event) {
  return std::visit([&](const auto& each) { return after(phase, each); }, event);
}

}  // namespace zeroband
