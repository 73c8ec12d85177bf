// A loop that the caller's thread shares with whichever workers are free.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "base/executor.h"

namespace zeroband {

// Calls body(index) for each index below `count`, and returns when all calls have. It never waits
// for a worker to become free: one that comes late finds nothing left to do.
inline void run_shared_loop(Executor& executor, size_t count,
                            const std::function<void(size_t)>& body) {
  constexpr size_t kMaxThreads = 8;
  struct Shared {
    std::atomic<size_t> next = 0;
    std::shared_mutex running;
    std::atomic_flag failed;
    std::exception_ptr error;
  };
  const auto shared = std::make_shared<Shared>();
  const auto take_part = [shared, count, body = &body] {
    const std::shared_lock lock(shared->running);
    for (size_t index = shared->next++; index < count; index = shared->next++) {
      try {
        (*body)(index);
      } catch (const std::exception&) {
        if (!shared->failed.test_and_set()) shared->error = std::current_exception();
      }
    }
  };
  for (size_t threads = 1; threads < std::min(count, kMaxThreads); ++threads) {
    executor.offload(take_part, [] {});
  }
  take_part();
  const std::unique_lock lock(shared->running);
  if (shared->error) std::rethrow_exception(shared->error);
}

}  // namespace zeroband
