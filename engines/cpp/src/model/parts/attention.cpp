#include "model/parts/attention.h"

#include <bit>
#include <cmath>

#include "base/error.h"

namespace weightcast {
namespace {

// A geometric series. A head count that is no power of two takes every second term of a longer one first.
std::vector<float> alibi_slopes(const Alibi& alibi, size_t heads, float scale) {
  const size_t length = std::bit_ceil(heads), half = length / 2;
  std::vector<float> slopes(heads);
  for (size_t head = 0; head < heads; ++head) {
    const size_t term = length == heads ? head : head < half ? 2 * head + 1 : 2 * (head - half);
    slopes[head] = float(std::exp2(-alibi.max_bias * double(term + 1) / double(length))) * (alibi.scaled ? scale : 1);
  }
  return slopes;
}

}  // namespace

void Attention::bind(Binder& binder, size_t dim) {
  if (heads % kv_heads) fail(heads, " heads cannot share ", kv_heads, " kv heads evenly");
  rope.check(head_dim);
  if (!scale) scale = 1 / std::sqrt(float(head_dim));
  const size_t queries = heads * head_dim, keys = kv_heads * head_dim;
  const bool one_gain = qk_norm_span == NormSpan::kHead;

  q = binder.linear("attn.q", queries, dim, qkv_bias);
  q_norm = bound(qk_norm, binder, "attn.q_norm", one_gain ? head_dim : queries);
  if (!kv_layer) {
    k = binder.linear("attn.k", keys, dim, qkv_bias);
    k_norm = bound(qk_norm, binder, "attn.k_norm", one_gain ? head_dim : keys);
    const auto v_precision = kv_heads < heads ? Binder::Precision::kFine : Binder::Precision::kUsual;
    if (!v_from_k) v = binder.linear("attn.v", keys, dim, qkv_bias, v_precision);
    v_norm = bound(v_norm, binder, "attn.v_norm", head_dim);
  }
  if (gated) gate = binder.linear("attn.gate", queries, dim, qkv_bias);
  if (has_sinks) sinks = binder.floats("attn.sinks", "weight", {heads});
  if (alibi) slopes = alibi_slopes(*alibi, heads, scale);
  out = binder.linear("attn.o", dim, queries, out_bias);
}

void LatentAttention::bind(Binder& binder, size_t dim) {
  const size_t head_dim = plain_dim + rope.dims;
  rope.check(head_dim);
  if (!scale) scale = 1 / std::sqrt(float(head_dim));
  if (q_rank) {
    q_down = binder.linear("attn.q_down", q_rank, dim, bias);
    q_norm = norm.bound(binder, "attn.q_latent_norm", q_rank);
  }
  q = binder.linear(q_rank ? "attn.q_up" : "attn.q", heads * head_dim, q_rank ? q_rank : dim);
  kv_down = binder.linear("attn.kv_down", kv_rank + rope.dims, dim, bias);
  kv_norm = norm.bound(binder, "attn.kv_latent_norm", kv_rank);
  kv_up = binder.linear("attn.kv_up", heads * (plain_dim + value_dim), kv_rank, false, Binder::Precision::kFine);
  out = binder.linear("attn.o", dim, heads * value_dim, bias);
}

}  // namespace weightcast
