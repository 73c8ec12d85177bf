// Lets the core hear SIGTERM, and leaves its meaning to the script: our handler notes the time, and
// calls the one that it has displaced. Where the signal would have ended the process, it still
// does, as soon as the island has told the others that it is leaving.
#pragma once

#include <optional>

#include "base/types.h"

namespace zeroband {

// Puts our handler first. A script may install its own at any time, so this precedes each wait.
void watch_sigterm();
// For a signal that our handler may have missed.
void note_sigterm();
// When the latest came; negative if none has.
Time latest_sigterm();

// While one lives, a SIGTERM that would end the process waits, for up to 20 s.
class SigtermDelay {
 public:
  SigtermDelay();
  SigtermDelay(const SigtermDelay&) = delete;
  SigtermDelay& operator=(const SigtermDelay&) = delete;
  ~SigtermDelay();
};

// One session's view of the signal.
class SigtermListener {
 public:
  SigtermListener();
  SigtermListener(const SigtermListener&) = delete;
  SigtermListener& operator=(const SigtermListener&) = delete;
  ~SigtermListener() { release(); }

  // When the latest came, if any has since this was made.
  [[nodiscard]] std::optional<Time> latest() const;
  // The process will end once every listener has called release(), or in half a second.
  [[nodiscard]] static bool is_fatal();
  void release();

 private:
  Time made_;
  bool released_ = false;
};

}  // namespace zeroband
