#pragma once

#include <pthread.h>

#include <cfenv>
#include <csignal>
#include <string>

namespace zeroband {

// The first call of each thread that the core starts. Ctrl-C belongs to the script's main thread,
// and a write to a closed socket must not raise SIGPIPE.
inline void set_up_thread(const std::string& name) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), name.c_str());
  std::fesetenv(FE_DFL_ENV);  // Not the script's: see arithmetic.h.
}

}  // namespace zeroband
