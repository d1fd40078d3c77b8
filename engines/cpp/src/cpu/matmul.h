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
// arithmetic: each panel of weights is widened to floats once, and multiplied by tokens that lie across the lanes of a
// vector. int4 weights meet inputs that are rounded to int8, however many tokens there are.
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
  enum class Method { kDots, kPanels, kIntegers };

  // An input in the form that a method needs. Products that follow each other share it if they can.
  struct Input {
    Method method;
    const float* x;
    size_t tokens, columns;
    size_t offset;  // in transposed_ or rounded_
  };

  struct Task {
    size_t input;
    Matrix weights;
    const float* bias;
    Strided<float> y;
  };

  void plan(const std::vector<Product>& products);
  void prepare_inputs();
  void prepare(const Input& input, size_t share, size_t shares);
  void run_task(const Task& task, float* scratch);
  void multiply(const Task& task, const float* transposed, size_t tokens, float* scratch) const;
  void multiply_panel(const Matrix& weights, size_t row, size_t column, const float* transposed, size_t tiles,
                      float* panel, float* sums) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Input> inputs_;
  std::vector<Task> tasks_;
  std::vector<Int8Group> rounded_;
  Buffer transposed_, scratch_;
};

}  // namespace weightcast
