#pragma once

#include "cpu/kernels.h"
#include "model/weights.h"

namespace weightcast {

// One vector as wide as the norm's gain. `out` may be `x`.
void normalize(const NormConfig& config, const Norm& norm, const float* x, float* out);
void activate(const Kernels& kernels, Activation activation, float* x, size_t count);
// These two do nothing for a limit of 0.
void soft_cap(float* x, size_t count, float limit);
void clip(float* x, size_t count, float limit);

}  // namespace weightcast
