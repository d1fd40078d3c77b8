#pragma once

#include <deque>
#include <map>

#include "cpu/kv_cache.h"
#include "cpu/matmul.h"
#include "cpu/rotations.h"

namespace weightcast {

// What the ops of one session share.
struct Workspace {
  Workspace(const Kernels& chosen, size_t threads) : kernels(chosen), pool(threads), matmul(chosen, pool) {}

  Rotations& rotations_of(const Rope& rope) {
    for (Rotations& each : rotations)
      if (each.rope == rope) return each;
    return rotations.emplace_back(rope);
  }

  // Calls task(index) for each index below `count`, on all threads.
  template <class Task>
  void for_each(size_t count, const Task& task) {
    const size_t shares = std::min(count, 4 * pool.size());
    pool.run(shares, [&](size_t share, size_t) {
      for (size_t index = count * share / shares; index < count * (share + 1) / shares; ++index) task(index);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Matmul matmul;
  std::map<size_t, KvCache> caches;  // by the layer that fills each
  std::deque<Rotations> rotations;
  std::vector<Buffer> buffers;  // a stack, for Scratch
  size_t buffers_in_use = 0;
};

// Lends floats until the end of its scope. Every layer borrows the same memory, which therefore stays in cache.
class Scratch {
 public:
  explicit Scratch(Workspace& space) : space_(space), mark_(space.buffers_in_use) {}
  ~Scratch() { space_.buffers_in_use = mark_; }
  Scratch(const Scratch&) = delete;

  Strided<float> rows(size_t count, size_t width) {
    if (space_.buffers_in_use == space_.buffers.size()) space_.buffers.emplace_back();
    return {space_.buffers[space_.buffers_in_use++].reserve(count * width), width};
  }

  // Room for the results of `layer`, which may be empty.
  Strided<float> results(const Linear& layer, size_t tokens) { return rows(tokens, layer.weight.rows); }

 private:
  Workspace& space_;
  size_t mark_;
};

}  // namespace weightcast
