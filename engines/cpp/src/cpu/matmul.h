#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "model/binder.h"

namespace weightcast {

// Applies linear layers to batches of tokens, on all threads. The weights are read where they lie in the mapped file.
//
// A few tokens are bound by memory, and read the weights straight into dot products. A larger batch is bound by
// arithmetic, and goes to a Multiplier. int4 always does.
class Matmul {
 public:
  struct Product {
    const Linear& layer;  // skipped if empty
    const float* x;       // [tokens, layer's columns]
    size_t tokens;
    float* y;  // [tokens, layer's rows]
  };

  Matmul(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // The products run side by side, so none may write another's input, or its own.
  void run(const std::vector<Product>& products);

 private:
  // Products that follow each other share their input if they can.
  struct Input {
    const Multiplier* multiplier;  // null for dot products
    const float* x;
    size_t tokens, columns;
    size_t offset;  // in packed_

    size_t groups() const { return multiplier ? ceil_div(columns, multiplier->group_columns) : 0; }
    size_t bytes_before(size_t group) const { return multiplier ? group * tokens * multiplier->group_bytes : 0; }
  };

  struct Task {
    size_t input;
    Matrix weights;
    const float* bias;
    Strided<float> y;
  };

  void plan(const std::vector<Product>& products);
  void pack_inputs(size_t shares);
  void run_task(const Task& task, float* sums);
  char* packed(const Input& input) { return reinterpret_cast<char*>(packed_.data()) + input.offset; }

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Input> inputs_;
  std::vector<Task> tasks_;
  Buffer packed_, sums_;
};

}  // namespace weightcast
