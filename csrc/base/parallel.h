#pragma once

#include <algorithm>
#include <future>
#include <vector>

#include "base/thread.h"

namespace zeroband {

// Calls work(begin, end) for runs that cover `count` items, on this thread and `helpers` others.
template <class Work>
void in_parallel(size_t count, size_t helpers, Work work) {
  constexpr size_t kLeastForAThread = 4;
  const size_t runs = std::clamp<size_t>(count / kLeastForAThread, 1, helpers + 1);
  std::vector<std::future<void>> others;
  for (size_t run = 1; run < runs; ++run) {
    others.push_back(std::async(std::launch::async, [&, run] {
      set_up_thread("zb-worker");
      work(count * run / runs, count * (run + 1) / runs);
    }));
  }
  work(0, count / runs);
  for (std::future<void>& other : others) other.get();
}

}  // namespace zeroband
