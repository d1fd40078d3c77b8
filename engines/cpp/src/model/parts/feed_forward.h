// The ops that look at one token alone.
#pragma once

#include "model/parts/norm.h"

namespace weightcast {

enum class Activation { kSilu, kGeluErf, kGeluTanh, kQuickGelu, kRelu, kRelu2 };

struct Mlp {
  static constexpr char kName[] = "mlp";

  size_t width = 0;
  Activation activation = Activation::kSilu;
  bool gated = true, bias = false;
  float limit = 0, up_offset = 0;

  Linear gate, up, down;

  void bind(Binder& binder, size_t dim, const std::string& module = kName);
};

struct Router {
  enum class Score { kSoftmax, kSigmoid, kSparseMixer };

  Score score = Score::kSoftmax;
  bool renormalize = true, bias = false, has_selection_bias = false, has_expert_scales = false, weighs_inputs = false;
  size_t groups = 1, active_groups = 1;
  size_t counted_in_group = 2;  // a group's score is the sum of this many of its best
  float scale = 1, mixer_epsilon = 0;
  OptionalNorm norm;

  Linear logits;
  std::vector<float> selection_bias, expert_scales;
};

struct Experts {
  static constexpr char kName[] = "mlp";

  Mlp form;  // of each expert, without weights
  size_t count = 0, active = 0;
  Router router;
  std::optional<Mlp> shared;
  bool has_shared_gate = false;
  OptionalNorm branch_norm;

  std::vector<Mlp> routed;
  Linear shared_gate;
  OptionalNorm shared_norm, shared_out_norm, routed_norm, routed_out_norm;

  void bind(Binder& binder, size_t dim);
};

// Takes in the layer's share of the per-layer embeddings.
struct LayerInputGate {
  static constexpr char kName[] = "input";

  size_t width = 0;
  Activation activation = Activation::kSilu;

  Linear gate, out;

  void bind(Binder& binder, size_t dim);
};

}  // namespace weightcast
