// The ops that keep a state of a fixed size, however long the sequence.
#pragma once

#include "model/parts/norm.h"

namespace weightcast {

// Each channel on its own, over a token and the `width - 1` before it.
struct Convolution {
  size_t width = 0;
  bool has_bias = false;

  size_t channels = 0;
  std::vector<float> taps;  // [width, channels], the oldest token's first
  std::vector<float> bias;

  void bind(Binder& binder, const std::string& module, size_t channel_count);
};

struct Mamba2 {
  static constexpr char kName[] = "mamba";

  size_t heads = 0, head_dim = 0, state_size = 0, groups = 0, norm_groups = 0;
  Convolution conv;
  Norm norm;
  bool bias = false;
  float least_step = 0, most_step = 0;

  Linear in, out;
  std::vector<float> step_bias, decay, skip;  // for each head

  void bind(Binder& binder, size_t dim);
};

struct DeltaNet {
  static constexpr char kName[] = "delta";

  size_t key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;
  Convolution conv;
  Norm norm;

  Linear q, k, v, gate, beta, step, out;
  std::vector<float> decay;  // for each value head

  void bind(Binder& binder, size_t dim);
};

struct ShortConv {
  static constexpr char kName[] = "short_conv";

  Convolution conv;  // the projections have a bias if it has

  Linear in, out;

  void bind(Binder& binder, size_t dim);
};

}  // namespace weightcast
