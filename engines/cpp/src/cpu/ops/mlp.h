#pragma once

#include "cpu/ops/op.h"

namespace weightcast {

struct MlpCall {
  const Mlp& mlp;
  const float* x;  // [tokens, dim]
  size_t tokens;
  float* out;  // may be x
};

// Side by side, so that the small experts of a mixture keep every thread busy.
void run_mlps(Workspace& space, const std::vector<MlpCall>& calls);

}  // namespace weightcast
