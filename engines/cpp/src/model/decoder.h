// A model as a tree of parts, as docs/reference/yalm.md defines them. Each part has its settings first, which a reader
// of the metadata fills in, and then its tensors, which `bind` does. A limit, cap or count of 0 means that there is
// none.
#pragma once

#include <variant>

#include "model/parts/attention.h"
#include "model/parts/feed_forward.h"
#include "model/parts/recurrent.h"

namespace weightcast {

using Op = std::variant<Attention, LatentAttention, Mlp, Experts, LayerInputGate, Mamba2, DeltaNet, ShortConv>;

// x = on_sum(x + scale * after(op(before(x))))
struct Sublayer {
  Op op;
  OptionalNorm before, after, on_sum;
  float scale = 1;
};

struct Layer {
  std::vector<Sublayer> sublayers;
  bool parallel = false, has_gain = false;

  float gain = 1;
};

// The per-layer embeddings.
struct LayerInputs {
  size_t width = 0;
  Norm norm;

  Matrix table;
  Linear projection;
};

struct Embedding {
  size_t vocab_size = 0, projected_from = 0;
  float scale = 1;
  bool learned_positions = false;
  OptionalNorm norm;
  std::optional<LayerInputs> layer_inputs;

  Matrix table, positions;
  Linear project_in;
};

struct LmHead {
  bool tied = false, bias = false;
  float scale = 1, soft_cap = 0;

  Linear project_out, logits;
};

struct Decoder {
  size_t dim = 0, context = 0;
  Embedding embedding;
  std::vector<Layer> layers;
  OptionalNorm final_norm;
  LmHead head;

  std::vector<Rope> ropes;  // the distinct ones, in order of use

  // Also refuses settings that contradict each other.
  void bind(Binder& binder);
};

}  // namespace weightcast
