#pragma once

#include "cpu/kernels.h"
#include "model/parts/feed_forward.h"

namespace weightcast {

// One vector as wide as the norm, in `runs` stretches that are each taken alone. `out` may be `x`.
void normalize(const Norm& norm, const float* x, float* out, size_t runs = 1);
// Each of the vectors in x[count], in place. Nothing happens without a norm.
void normalize_each(const OptionalNorm& norm, float* x, size_t count);
void activate(const Kernels& kernels, Activation activation, float* x, size_t count);
float sum_of_squares(const float* x, size_t count);
float sigmoid(float x);
float softplus(float x);

void scale_by(float factor, float* x, size_t count);
// x *= factors
void multiply_by(const float* factors, float* x, size_t count);
// out += factor x
void add_scaled(float factor, const float* x, float* out, size_t count);

// These two do nothing for a limit of 0.
void soft_cap(float* x, size_t count, float limit);
void clip(float* x, size_t count, float limit);

}  // namespace weightcast
