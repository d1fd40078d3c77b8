#include "cpu/ops/attend.h"

#include <algorithm>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

constexpr size_t kPage = KvCache::kPage;
constexpr size_t kMostQueries = 32;
constexpr size_t kWidestVector = 16;

// Queries of one kv head that share one pass over its pages. They are numbered by token, and within a token by head.
// No query's result depends on the others in its block.
class QueryBlock {
 public:
  QueryBlock(const Kernels& kernels, const Scoring& scoring, KvCache& cache, const Step& step, size_t kv_head,
             size_t first, size_t count)
      : kernels_(kernels),
        scoring_(scoring),
        cache_(cache),
        position_(step.position),
        group_(scoring.heads / cache.form.heads),
        kv_head_(kv_head),
        first_(first),
        count_(count),
        begin_(first_seen(position_ + token(0))),
        end_(position_ + token(count - 1) + 1) {}

  static size_t first_seen(const Scoring& scoring, size_t position) {
    const size_t in_window = scoring.window && position >= scoring.window ? position + 1 - scoring.window : 0;
    return std::max(in_window, scoring.chunk ? position - position % scoring.chunk : 0);
  }

  // The floats that `run` needs for each query, where a step's queries see `span` positions in all.
  static size_t scratch_width(const KvCache::Form& form, size_t span) {
    return round_up(form.key_dim + form.value_dim + kPage + scores_width(span), kWidestVector);
  }

  void run(const float* queries, float* out, float* scratch) {
    const KvCache::Form& form = cache_.form;
    const Strided<float> scores{scratch, scores_width(end_ - begin_)};
    const Strided<float> results{scores[count_], form.value_dim};
    std::fill(scratch, results[count_], 0.f);
    if (form.values_in_keys) score_by_rows(queries, scores, results[count_]);
    if (!form.values_in_keys) score(queries, scores, results[count_]);
    for (size_t i = 0; i < count_; ++i) weigh(i, scores[i]);
    for (size_t at = begin_; at < end_; at = round_up(at + 1, kPage)) {
      const size_t page = at / kPage, depth = std::min(kPage - at % kPage, end_ - at);
      const Strided<float> values = cache_.values(page, kv_head_);
      kernels_.add_product({count_,
                            depth,
                            form.value_dim,
                            {scores.data + (at - origin()), scores.stride},
                            {values[at % kPage], values.stride},
                            results,
                            cache_.values(next(page), kv_head_).data});
    }
    for (size_t i = 0; i < count_; ++i) std::copy_n(results[i], form.value_dim, out + place(i) * form.value_dim);
  }

 private:
  // Whole pages, and room for a sink.
  static size_t scores_width(size_t span) { return round_up(span, kPage) + kPage + kWidestVector; }

  size_t first_seen(size_t position) const { return first_seen(scoring_, position); }
  size_t token(size_t i) const { return (first_ + i) / group_; }
  size_t head(size_t i) const { return kv_head_ * group_ + (first_ + i) % group_; }
  size_t place(size_t i) const { return token(i) * scoring_.heads + head(i); }
  size_t origin() const { return begin_ - begin_ % kPage; }  // the position of a row's first score
  size_t next(size_t page) const { return std::min(page + 1, (end_ - 1) / kPage); }

  void score(const float* queries, Strided<float> scores, float* scaled) {
    const size_t size = cache_.form.key_dim;
    for (size_t i = 0; i < count_; ++i)
      for (size_t k = 0; k < size; ++k) scaled[i * size + k] = queries[place(i) * size + k] * scoring_.scale;
    for (size_t at = origin(); at < end_; at += kPage) {
      kernels_.add_product({count_,
                            size,
                            kPage,
                            {scaled, size},
                            {cache_.keys(at / kPage, kv_head_).data, kPage},
                            {scores.data + (at - origin()), scores.stride},
                            cache_.keys(next(at / kPage), kv_head_).data});
    }
  }

  // For keys that lie in rows, it is the queries that are transposed.
  void score_by_rows(const float* queries, Strided<float> scores, float* scratch) {
    const size_t size = cache_.form.key_dim, width = round_up(count_, kWidestVector);
    const Strided<float> transposed{scratch, width}, of_page{transposed[size], width};
    for (size_t k = 0; k < size; ++k)
      for (size_t i = 0; i < width; ++i)
        transposed[k][i] = i < count_ ? queries[place(i) * size + k] * scoring_.scale : 0;
    for (size_t at = origin(); at < end_; at += kPage) {
      const size_t keys = std::min(kPage, end_ - at);
      std::fill(of_page[0], of_page[keys], 0.f);
      kernels_.add_product(
          {keys, size, width, {cache_.keys(at / kPage, kv_head_).data, size}, {transposed.data, width}, of_page});
      for (size_t i = 0; i < count_; ++i)
        for (size_t key = 0; key < keys; ++key) scores[i][at - origin() + key] = of_page[key][i];
    }
  }

  // Turns one query's scores into shares, which are 0 for the keys that it does not see.
  void weigh(size_t i, float* scores) const {
    const size_t position = position_ + token(i), begin = first_seen(position), count = position + 1 - begin;
    float* seen = scores + (begin - origin());
    soft_cap(seen, count, scoring_.soft_cap);
    if (!scoring_.slopes.empty())
      for (size_t key = 0; key < count; ++key) seen[key] -= scoring_.slopes[head(i)] * float(count - 1 - key);
    if (!scoring_.sinks.empty()) seen[count] = scoring_.sinks[head(i)];
    kernels_.softmax(seen, count + !scoring_.sinks.empty());
    std::fill(scores, seen, 0.f);
    std::fill(seen + count, scores + (end_ - origin()), 0.f);
  }

  const Kernels& kernels_;
  const Scoring& scoring_;
  KvCache& cache_;
  const size_t position_, group_, kv_head_, first_, count_;
  const size_t begin_, end_;  // the positions that any of its queries sees
};

}  // namespace

void attend(Workspace& space, const Scoring& scoring, KvCache& cache, const Step& step, const float* queries,
            float* out) {
  const size_t kv_heads = cache.form.heads, for_each_head = step.tokens * (scoring.heads / kv_heads);
  const size_t size = std::min(kMostQueries, ceil_div(for_each_head, ceil_div(space.pool.size(), kv_heads)));
  const size_t blocks = ceil_div(for_each_head, size);
  const size_t span = step.position + step.tokens - QueryBlock::first_seen(scoring, step.position);
  Scratch scratch(space);
  const Strided<float> of_thread =
      scratch.rows(space.pool.size(), round_up(size, kWidestVector) * QueryBlock::scratch_width(cache.form, span));
  space.pool.run(kv_heads * blocks, [&](size_t index, size_t thread) {
    const size_t first = index % blocks * size;
    QueryBlock(space.kernels, scoring, cache, step, index / blocks, first, std::min(size, for_each_head - first))
        .run(queries, out, of_thread[thread]);
  });
}

}  // namespace weightcast
