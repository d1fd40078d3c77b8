#pragma once

#include <vector>

#include "model/container.h"
#include "model/matrix.h"
#include "model/rope.h"

namespace weightcast {

// The model's features, as docs/yalm.md defines them. A limit, cap or count of 0 means that there is none.

enum class Activation { kSilu, kGeluErf, kGeluTanh, kQuickGelu, kRelu, kRelu2 };
enum class Placement { kPre, kPost, kParallel };

struct AttentionConfig {
  size_t heads = 0, kv_heads = 0, head_dim = 0, window = 0;
  Rope rope;
  bool qkv_bias = false, out_bias = false, qk_norm = false;
  float scale = 0, soft_cap = 0, qkv_clip = 0;
};

struct MlpConfig {
  size_t width = 0, experts = 0, active_experts = 0;
  Activation activation = Activation::kSilu;
  bool gated = true, bias = false, renormalize = true;
};

struct LayerConfig {
  AttentionConfig attention;
  MlpConfig mlp;
};

struct NormConfig {
  Placement placement = Placement::kPre;
  float eps = 0;
  bool centered = false, on_outputs = false, offset = false, final = true;
};

struct Config {
  Format format = Format::kFp16;
  size_t dim = 0, context = 0, vocab_size = 0, projected_from = 0;
  bool tied = false, learned_positions = false, head_bias = false;
  float embedding_scale = 1, logit_soft_cap = 0;
  NormConfig norm;
  std::vector<LayerConfig> layers;
};

// Reads either profile, and refuses a version, a feature or a value that it does not know.
Config read_config(const Container& file);

}  // namespace weightcast
