#include <algorithm>

#include "cpu/elementwise.h"
#include "cpu/ops/attend.h"

namespace weightcast {
namespace {

// Keys and values are never expanded. Each query is carried into the latent's space, attends to the cached latents
// there, and only its result is expanded.
class LatentAttentionOp final : public CpuOp {
 public:
  LatentAttentionOp(const LatentAttention& part, Workspace& space, size_t layer)
      : part_(part),
        space_(space),
        rotations_(space.rotations_of(part.rope)),
        cache_(space.caches.try_emplace(layer, KvCache::Form{1, part.kv_rank + part.rope.dims, part.kv_rank, true})
                   .first->second) {
    cache_.keep(0);
  }

  void run(const Step& step, const float* x, float* out) override {
    const size_t tokens = step.tokens, heads = part_.heads;
    Scratch scratch(space_);
    const auto q_latent = scratch.results(part_.q_down, tokens), latent = scratch.results(part_.kv_down, tokens);
    space_.matmul.run({{part_.q_down, x, tokens, q_latent.data}, {part_.kv_down, x, tokens, latent.data}});
    rotations_.tabulate(step.position, tokens, step.sequence_length);
    space_.for_each(tokens, [&](size_t token) {
      if (part_.q_rank) normalize(part_.q_norm, q_latent[token], q_latent[token]);
      normalize(part_.kv_norm, latent[token], latent[token]);
      rotations_.rotate(token, latent[token] + part_.kv_rank);
    });
    cache_.store(space_.pool, step.position, tokens, latent.data, nullptr);

    const auto q = scratch.results(part_.q, tokens);
    space_.matmul.run({{part_.q, part_.q_rank ? q_latent.data : x, tokens, q.data}});
    const auto absorbed = scratch.rows(tokens, heads * latent.stride);
    const auto widened = scratch.rows(space_.pool.size(), kRowsAtOnce * part_.kv_rank);
    space_.pool.run(heads, [&](size_t head, size_t thread) { absorb(head, tokens, q, absorbed, widened[thread]); });

    const auto mixed = scratch.rows(tokens, heads * part_.kv_rank),
               values = scratch.rows(tokens, heads * part_.value_dim);
    attend(space_, {heads, part_.scale}, cache_, step, absorbed.data, mixed.data);
    space_.pool.run(heads, [&](size_t head, size_t) {
      const Matrix expansion = part_.kv_up.weight.slice(first_row_of(head) + part_.plain_dim, part_.value_dim);
      for (size_t token = 0; token < tokens; ++token)
        space_.kernels.matvec(expansion, mixed[token] + head * part_.kv_rank, values[token] + head * part_.value_dim);
    });
    space_.matmul.run({{part_.out, values.data, tokens, out}});
  }

 private:
  static constexpr size_t kRowsAtOnce = 16;

  // kv_up has each head's key rows, and then its value rows.
  size_t first_row_of(size_t head) const { return head * (part_.plain_dim + part_.value_dim); }

  // The channels without rope are multiplied by the head's key rows, and those with it are turned and follow them.
  void absorb(size_t head, size_t tokens, Strided<float> all_queries, Strided<float> all_absorbed,
              float* widened) const {
    const size_t rank = part_.kv_rank, plain = part_.plain_dim, turned = part_.rope.dims;
    const Strided<const float> queries{all_queries.data + head * (plain + turned), all_queries.stride};
    const Strided<float> absorbed{all_absorbed.data + head * (rank + turned), all_absorbed.stride};
    for (size_t token = 0; token < tokens; ++token) {
      std::fill_n(absorbed[token], rank, 0.f);
      std::copy_n(queries[token] + plain, turned, absorbed[token] + rank);
      rotations_.rotate(token, absorbed[token] + rank);
    }
    for (size_t first = 0; first < plain; first += kRowsAtOnce) {
      const size_t rows = std::min(kRowsAtOnce, plain - first);
      for (size_t row = 0; row < rows; ++row)
        space_.kernels.widen(part_.kv_up.weight, first_row_of(head) + first + row, 0, rank, widened + row * rank);
      space_.kernels.add_product(
          {tokens, rows, rank, {queries.data + first, queries.stride}, {widened, rank}, absorbed});
    }
  }

  const LatentAttention& part_;
  Workspace& space_;
  Rotations& rotations_;
  KvCache& cache_;
};

}  // namespace

std::unique_ptr<CpuOp> make_op(const LatentAttention& part, Workspace& space, size_t layer) {
  return std::make_unique<LatentAttentionOp>(part, space, layer);
}

}  // namespace weightcast
