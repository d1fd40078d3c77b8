#include "cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>

namespace weightcast {
namespace {

// Waits briefly for `ready`. Yielding lets a machine with more threads than cores get on with its work.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

size_t available_threads() {
  size_t count = std::thread::hardware_concurrency();
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = size_t(CPU_COUNT(&allowed));
  if (size_t quota = 0, period = 0; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period)
    count = std::min(count, (quota + period - 1) / period);
#endif
  return std::max<size_t>(count, 1);
}

ThreadPool::ThreadPool(size_t threads) {
  try {
    for (size_t thread = 1; thread < threads; ++thread)
      workers_.emplace_back([this, thread] {
        while (await_job()) drain(thread);
      });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(const Job& job) {
  job_ = job;
  unfinished_ = job.count;
  unclaimed_ = job.count;
  if (sleepers_) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (unfinished_) std::this_thread::yield();
}

void ThreadPool::drain(size_t thread) {
  for (size_t left = unclaimed_; left;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    // Only now is job_ safe to read: it cannot be replaced before the claimed task has finished.
    job_.call(job_.task, job_.count - left, thread);
    --unfinished_;
    left = unclaimed_;
  }
}

bool ThreadPool::await_job() {
  if (spin_until([&] { return unclaimed_ > 0; })) return true;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return stopping_ || unclaimed_ > 0; });
  --sleepers_;
  return !stopping_;
}

}  // namespace weightcast
