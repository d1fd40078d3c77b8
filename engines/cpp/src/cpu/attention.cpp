#include "cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "cpu/elementwise.h"

namespace weightcast {

void Attention::run(size_t layer, const Backend::Batch& batch, const float* x, float* out) {
  const AttentionConfig& config = model_.config.layers[layer].attention;
  const AttentionWeights& weights = model_.weights.layers[layer].attention;
  const size_t tokens = batch.ids.size(), size = config.head_dim;
  const size_t q_width = config.heads * size, kv_width = config.kv_heads * size;
  float *q = q_.reserve(tokens * q_width), *k = k_.reserve(tokens * kv_width), *v = v_.reserve(tokens * kv_width);
  matmul_.run(x, tokens, {{weights.q, q}, {weights.k, k}, {weights.v, v}});

  Cache& cache = caches_[layer];
  grow(cache, config, batch.position + tokens);
  if (layer == 0 || config.rope != model_.config.layers[layer - 1].attention.rope) tabulate_rope(config.rope, batch);
  pool_.run(tokens, [&](size_t token, size_t) {
    prepare_heads(config, weights.q_norm, token, config.heads, q + token * q_width);
    prepare_heads(config, weights.k_norm, token, config.kv_heads, k + token * kv_width);
    clip(v + token * kv_width, kv_width, config.qkv_clip);
  });
  for (size_t token = 0; token < tokens; ++token) {
    const Page& page = cache[(batch.position + token) / kPage];
    const size_t slot = (batch.position + token) % kPage;
    for (size_t i = 0; i < kv_width; ++i) page.keys[i * kPage + slot] = k[token * kv_width + i];
    for (size_t head = 0; head < config.kv_heads; ++head)
      std::copy_n(v + token * kv_width + head * size, size, page.values + (head * kPage + slot) * size);
  }

  const size_t capacity = cache.size() * kPage;
  float* scores = scores_.reserve(pool_.size() * capacity);
  pool_.run(config.heads, [&](size_t head, size_t thread) {
    for (size_t token = 0; token < tokens; ++token)
      attend(config, cache, head / (config.heads / config.kv_heads), batch.position + token,
             q + token * q_width + head * size, scores + thread * capacity);
  });
  matmul_.run(q, tokens, {{weights.out, out}});
}

void Attention::grow(Cache& cache, const AttentionConfig& config, size_t length) const {
  const size_t floats = config.kv_heads * config.head_dim * kPage;
  while (cache.size() * kPage < length) {
    Buffer storage;
    float* keys = storage.reserve(2 * floats);
    cache.push_back({std::move(storage), keys, keys + floats});
  }
}

void Attention::tabulate_rope(const Rope& rope, const Backend::Batch& batch) {
  const std::vector<double> frequencies = rope.frequencies(batch.sequence_length);
  rotations_.clear();
  for (size_t position = batch.position; position < batch.position + batch.ids.size(); ++position) {
    for (double frequency : frequencies) {
      rotations_.push_back(float(rope.magnitude * std::cos(double(position) * frequency)));
      rotations_.push_back(float(rope.magnitude * std::sin(double(position) * frequency)));
    }
  }
}

// Clamps, norms and rotates the query or key heads of one token.
void Attention::prepare_heads(const AttentionConfig& config, const Norm& norm, size_t token, size_t heads,
                              float* x) const {
  const float* rotation = rotations_.data() + token * config.rope.dims;
  for (float* head = x; head < x + heads * config.head_dim; head += config.head_dim) {
    clip(head, config.head_dim, config.qkv_clip);
    if (config.qk_norm) normalize(model_.config.norm, norm, head, head);
    for (size_t i = 0; i < config.rope.dims; i += 2) {
      const float real = head[i], imaginary = head[i + 1];
      head[i] = real * rotation[i] - imaginary * rotation[i + 1];
      head[i + 1] = real * rotation[i + 1] + imaginary * rotation[i];
    }
  }
}

// Replaces one query head by what it attends to.
void Attention::attend(const AttentionConfig& config, const Cache& cache, size_t kv_head, size_t position, float* head,
                       float* scores) const {
  const size_t size = config.head_dim, offset = kv_head * size * kPage, end = position + 1;
  const size_t begin = config.window && end > config.window ? end - config.window : 0;
  for (size_t i = 0; i < size; ++i) head[i] *= config.scale;
  for (size_t page = begin / kPage; page * kPage < end; ++page) {
    std::fill_n(scores + page * kPage, kPage, 0.f);
    kernels_.mix(head, cache[page].keys + offset, size, kPage, scores + page * kPage);
  }
  soft_cap(scores + begin, end - begin, config.soft_cap);
  kernels_.softmax(scores + begin, end - begin);
  std::fill_n(head, size, 0.f);
  for (size_t at = begin; at < end;) {
    const size_t count = std::min(kPage - at % kPage, end - at);
    kernels_.mix(scores + at, cache[at / kPage].values + offset + at % kPage * size, count, size, head);
    at += count;
  }
}

}  // namespace weightcast
