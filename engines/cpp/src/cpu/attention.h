#pragma once

#include <vector>

#include "backend.h"
#include "cpu/matmul.h"
#include "model/model.h"

namespace weightcast {

// The attention of every layer, and their key-value caches.
class Attention {
 public:
  Attention(const Model& model, const Kernels& kernels, ThreadPool& pool, Matmul& matmul)
      : model_(model), kernels_(kernels), pool_(pool), matmul_(matmul), caches_(model.config.layers.size()) {}

  // x and out are [batch, dim]. The layers of a batch must come in order.
  void run(size_t layer, const Backend::Batch& batch, const float* x, float* out);

 private:
  // The cache grows by pages of this many positions, and nothing moves when it does.
  static constexpr size_t kPage = 64;

  // Keys are stored transposed, so that scores, like results, are a weighted sum of rows.
  struct Page {
    Buffer storage;
    float* keys;    // [kv_heads, head_dim, kPage]
    float* values;  // [kv_heads, kPage, head_dim]
  };
  using Cache = std::vector<Page>;

  void grow(Cache& cache, const AttentionConfig& config, size_t length) const;
  void tabulate_rope(const Rope& rope, const Backend::Batch& batch);
  void prepare_heads(const AttentionConfig& config, const Norm& norm, size_t token, size_t heads, float* x) const;
  void attend(const AttentionConfig& config, const Cache& cache, size_t kv_head, size_t position, float* head,
              float* scores) const;

  const Model& model_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Matmul& matmul_;
  std::vector<Cache> caches_;
  std::vector<float> rotations_;  // [batch, rope dims]: a cosine and a sine for each pair of channels
  Buffer q_, k_, v_, scores_;
};

}  // namespace weightcast
