#include "base/worker_pool.h"

#include "base/thread.h"

namespace zeroband {

WorkerPool::WorkerPool(size_t workers, std::function<void(Task)> post_to_owner)
    : post_to_owner_(std::move(post_to_owner)) {
  while (threads_.size() < workers) threads_.emplace_back([this] { serve(); });
}

WorkerPool::~WorkerPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::offload(Task work, Task done) {
  if (threads_.empty()) {
    return post([work = std::move(work), done = std::move(done)] {
      work();
      done();
    });
  }
  {
    const std::scoped_lock lock(mutex_);
    queue_.emplace_back(std::move(work), std::move(done));
  }
  changed_.notify_one();
}

void WorkerPool::serve() {
  set_up_thread("zb-worker");
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    auto [work, done] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      work();
    } catch (const std::exception&) {
      done = [error = std::current_exception()] { std::rethrow_exception(error); };
    }
    post(std::move(done));
  }
}

}  // namespace zeroband
