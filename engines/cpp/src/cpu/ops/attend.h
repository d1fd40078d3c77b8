#pragma once

#include <span>

#include "cpu/ops/op.h"

namespace weightcast {

// How queries weigh the keys of a cache. A limit of 0 is none, and so is an empty span.
struct Scoring {
  size_t heads;
  float scale, soft_cap = 0;
  size_t window = 0, chunk = 0;
  std::span<const float> slopes = {}, sinks = {};  // for each head
};

// From queries[tokens, heads, key_dim] to out[tokens, heads, value_dim]. The cache must hold the step's own tokens.
void attend(Workspace& space, const Scoring& scoring, KvCache& cache, const Step& step, const float* queries,
            float* out);

}  // namespace weightcast
