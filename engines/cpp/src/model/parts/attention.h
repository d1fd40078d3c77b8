#pragma once

#include "model/parts/norm.h"
#include "model/parts/rope.h"

namespace weightcast {

struct Alibi {
  double max_bias = 0;
  bool scaled = false;
};

struct QueryTemperature {
  double strength = 0;
  size_t period = 1, offset = 0;
};

struct Attention {
  static constexpr char kName[] = "attn";
  enum class NormSpan { kHead, kEachHead, kAll };

  size_t heads = 0, kv_heads = 0, head_dim = 0, window = 0, chunk = 0;
  Rope rope;
  bool qkv_bias = false, out_bias = false, has_sinks = false, gated = false, v_from_k = false;
  float scale = 0, soft_cap = 0, qkv_clip = 0;
  OptionalNorm qk_norm, v_norm;
  NormSpan qk_norm_span = NormSpan::kHead;
  std::optional<Alibi> alibi;
  std::optional<QueryTemperature> temperature;
  std::optional<size_t> kv_layer;

  Linear q, k, v, gate, out;
  OptionalNorm q_norm, k_norm;
  std::vector<float> sinks, slopes;  // for each head

  void bind(Binder& binder, size_t dim);
};

// A head of q or k is `plain_dim` channels without rope, and then `rope.dims` with it.
struct LatentAttention {
  static constexpr char kName[] = "attn";

  size_t heads = 0, q_rank = 0, kv_rank = 0, plain_dim = 0, value_dim = 0;
  Rope rope;
  Norm norm;
  bool bias = false;
  float scale = 0;

  Linear q_down, q, kv_down, kv_up, out;
  Norm q_norm, kv_norm;

  void bind(Binder& binder, size_t dim);
};

}  // namespace weightcast
