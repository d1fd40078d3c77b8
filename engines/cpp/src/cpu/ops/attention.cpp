#include <algorithm>
#include <cmath>

#include "cpu/elementwise.h"
#include "cpu/ops/attend.h"

namespace weightcast {
namespace {

class AttentionOp final : public CpuOp {
 public:
  AttentionOp(const Attention& part, Workspace& space, size_t layer)
      : part_(part),
        space_(space),
        rotations_(space.rotations_of(part.rope)),
        cache_(space.caches
                   .try_emplace(part.kv_layer.value_or(layer),
                                KvCache::Form{part.kv_heads, part.head_dim, part.head_dim, false})
                   .first->second) {
    cache_.keep(part.window && part.chunk ? std::min(part.window, part.chunk) : part.window + part.chunk);
  }

  void run(const Step& step, const float* x, float* out) override {
    const size_t tokens = step.tokens;
    Scratch scratch(space_);
    const auto q = scratch.results(part_.q, tokens), gate = scratch.results(part_.gate, tokens);
    const auto k = scratch.results(part_.k, tokens), v = scratch.results(part_.k, tokens);
    space_.matmul.run({{part_.q, x, tokens, q.data},
                       {part_.k, x, tokens, k.data},
                       {part_.v, x, tokens, v.data},
                       {part_.gate, x, tokens, gate.data}});

    rotations_.tabulate(step.position, tokens, step.sequence_length);
    space_.for_each(tokens, [&](size_t token) {
      prepare_heads(part_.q_norm, token, part_.heads, q[token]);
      scale_by(temperature_at(step.position + token), q[token], q.stride);
      if (part_.kv_layer) return;
      if (part_.v_from_k) std::copy_n(k[token], k.stride, v[token]);
      prepare_heads(part_.k_norm, token, part_.kv_heads, k[token]);
      clip(v[token], v.stride, part_.qkv_clip);
      normalize_each(part_.v_norm, v[token], v.stride);
    });
    if (!part_.kv_layer) cache_.store(space_.pool, step.position, tokens, k.data, v.data);

    const Scoring scoring{part_.heads, part_.scale,  part_.soft_cap, part_.window,
                          part_.chunk, part_.slopes, part_.sinks};
    const auto mixed = scratch.results(part_.q, tokens);
    attend(space_, scoring, cache_, step, q.data, mixed.data);
    if (part_.gated) {
      space_.for_each(tokens, [&](size_t token) {
        for (size_t i = 0; i < gate.stride; ++i) mixed[token][i] *= sigmoid(gate[token][i]);
      });
    }
    space_.matmul.run({{part_.out, mixed.data, tokens, out}});
  }

 private:
  // Clamps, norms and rotates the query or key heads of one token.
  void prepare_heads(const OptionalNorm& norm, size_t token, size_t heads, float* x) const {
    const size_t width = heads * part_.head_dim;
    clip(x, width, part_.qkv_clip);
    if (norm && part_.qk_norm_span == Attention::NormSpan::kEachHead) {
      normalize(*norm, x, x, heads);
    } else {
      normalize_each(norm, x, width);
    }
    for (size_t head = 0; head < heads; ++head) rotations_.rotate(token, x + head * part_.head_dim);
  }

  float temperature_at(size_t position) const {
    if (!part_.temperature) return 1;
    const auto [strength, period, offset] = *part_.temperature;
    return float(1 + strength * std::log1p(double((position + offset) / period)));
  }

  const Attention& part_;
  Workspace& space_;
  Rotations& rotations_;
  KvCache& cache_;
};

}  // namespace

std::unique_ptr<CpuOp> make_op(const Attention& part, Workspace& space, size_t layer) {
  return std::make_unique<AttentionOp>(part, space, layer);
}

}  // namespace weightcast
