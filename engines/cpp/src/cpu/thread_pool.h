#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace weightcast {

// The processors that this process may use, by its affinity and its cgroup's quota.
size_t available_threads();

// Threads that stay awake between the hundred or so short jobs of one token, and sleep when no more come.
class ThreadPool {
 public:
  explicit ThreadPool(size_t threads);
  ~ThreadPool() { stop(); }

  size_t size() const { return workers_.size() + 1; }

  // Calls task(index, thread) for each index below `count`, on the calling thread too. Tasks must not throw.
  template <class Task>
  void run(size_t count, const Task& task) {
    if (count == 1) return task(size_t(0), size_t(0));
    dispatch({count, &task, [](const void* erased, size_t index, size_t thread) {
                (*static_cast<const Task*>(erased))(index, thread);
              }});
  }

 private:
  struct Job {
    size_t count;
    const void* task;
    void (*call)(const void* task, size_t index, size_t thread);
  };

  void dispatch(const Job& job);
  void drain(size_t thread);
  bool await_job();
  void stop();

  Job job_ = {};
  // A job ends with its last task, not its last thread, so a descheduled worker that holds no task delays nobody.
  alignas(64) std::atomic<size_t> unclaimed_ = 0;
  alignas(64) std::atomic<size_t> unfinished_ = 0;
  std::atomic<size_t> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace weightcast
