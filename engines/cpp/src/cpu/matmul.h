#pragma once

#include <initializer_list>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "model/weights.h"

namespace weightcast {

// Applies linear layers to a batch of tokens, on all threads.
//
// A few tokens are bound by memory, and read the weights straight into dot products. A larger batch is bound by
// arithmetic: each panel of weights is widened to floats once, and multiplied by tokens that lie across the lanes of a
// vector. That way round the weights need no repacking, so they stay in the mapped file.
class Matmul {
 public:
  struct Product {
    const Linear& layer;  // skipped if empty
    float* y;             // [tokens, layer's rows]
  };

  Matmul(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // The layers share the input x[tokens, columns].
  void run(const float* x, size_t tokens, std::initializer_list<Product> products);

 private:
  struct Task {
    Matrix weights;
    const float* bias;
    float* y;
    size_t y_stride;
  };

  void split(std::initializer_list<Product> products, size_t multiple, size_t most_rows);
  const float* transpose(const float* x, size_t tokens, size_t columns);
  void dot(const Task& task, const float* x, size_t tokens) const;
  void multiply(const Task& task, const float* transposed, size_t tokens, float* scratch) const;
  void multiply_panel(const Matrix& weights, size_t row, size_t column, const float* transposed, size_t tiles,
                      float* panel, float* sums) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Task> tasks_;
  Buffer transposed_, scratch_;
};

}  // namespace weightcast
