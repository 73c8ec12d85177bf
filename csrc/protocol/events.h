// What happens in a run, and why an island waits or stops. The text is for people; programs read
// the kind. A kind from a newer release is read as `other`.
#pragma once

#include <string>

#include "base/record.h"

namespace zeroband {

BOOST_DEFINE_ENUM_CLASS(EventKind, other, started, joined, left, lost, late, refused,
                        state_replaced, state_lost, state_repaired, non_finite, clipped, slow_link,
                        tuned, evicted, readmitted, settings_changed, stop, exporting)
BOOST_DEFINE_ENUM_CLASS(Severity, info, warning)

struct Event {
  EventKind kind = EventKind::other;
  Severity severity = Severity::info;
  std::string text;
  std::string by;  // Who gave the order behind it, if any.
};
ZEROBAND_RECORD(Event, kind, severity, text, by)
ZEROBAND_TAG(Event, "event")

// Islands coming and going, and changes of plan, are routine. Everything else needs the user's
// attention.
inline Event event_of(EventKind kind, std::string text) {
  const bool routine = kind == EventKind::started || kind == EventKind::joined ||
                       kind == EventKind::left || kind == EventKind::lost ||
                       kind == EventKind::late || kind == EventKind::tuned;
  return {kind, routine ? Severity::info : Severity::warning, std::move(text)};
}

BOOST_DEFINE_ENUM_CLASS(Cause, other, timed_out, too_few_islands, other_run, unrelated_history,
                        run_ended, state_lost, diverged, too_slow, terminated, evicted, stopped)

// Empty text means that there is none.
struct Reason {
  std::string text;
  Cause cause = Cause::other;

  explicit operator bool() const { return !text.empty(); }
  bool operator==(const Reason&) const = default;
};
ZEROBAND_RECORD(Reason, text, cause)

inline Reason gave_up_on(const Reason& awaited) {
  return {"gave up after ZEROBAND_ROUND_TIMEOUT of waiting for " + awaited.text,
          awaited.cause == Cause::other ? Cause::timed_out : awaited.cause};
}

}  // namespace zeroband
