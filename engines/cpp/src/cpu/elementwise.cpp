#include "cpu/elementwise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace weightcast {
namespace {

// Separate partial sums let the compiler use vectors without reordering any addition.
template <class Term>
float sum_of(const float* x, size_t count, Term term) {
  constexpr size_t kPartials = 16;
  float partials[kPartials] = {};
  size_t i = 0;
  for (; i + kPartials <= count; i += kPartials)
    for (size_t lane = 0; lane < kPartials; ++lane) partials[lane] += term(x[i + lane]);
  for (; i < count; ++i) partials[0] += term(x[i]);
  return std::accumulate(partials, partials + kPartials, 0.f);
}

template <class Function>
void map_in_place(float* x, size_t count, Function function) {
  std::transform(x, x + count, x, function);
}

}  // namespace

void normalize(const Norm& norm, const float* x, float* out, size_t runs) {
  const size_t length = norm.width / runs;
  for (size_t first = 0; first < norm.width; first += length) {
    const float* run = x + first;
    const float mean = norm.centered ? sum_of(run, length, [](float v) { return v; }) / float(length) : 0;
    const float variance = sum_of(run, length, [&](float v) { return (v - mean) * (v - mean); }) / float(length);
    const float scale = 1 / std::sqrt(variance + norm.eps);
    for (size_t i = 0; i < length; ++i) out[first + i] = (run[i] - mean) * scale;
  }
  multiply_by(norm.gain.data(), out, norm.gain.size());
  add_scaled(1, norm.bias.data(), out, norm.bias.size());
}

void normalize_each(const OptionalNorm& norm, float* x, size_t count) {
  if (norm)
    for (size_t first = 0; first < count; first += norm->width) normalize(*norm, x + first, x + first);
}

float sum_of_squares(const float* x, size_t count) {
  return sum_of(x, count, [](float v) { return v * v; });
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float softplus(float x) { return std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

void scale_by(float factor, float* x, size_t count) {
  if (factor != 1) map_in_place(x, count, [=](float v) { return v * factor; });
}

void multiply_by(const float* factors, float* x, size_t count) {
  for (size_t i = 0; i < count; ++i) x[i] *= factors[i];
}

void add_scaled(float factor, const float* x, float* out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] += factor * x[i];
}

void activate(const Kernels& kernels, Activation activation, float* x, size_t count) {
  constexpr float kSqrt2 = std::numbers::sqrt2_v<float>;
  constexpr float kTanhSlope = 2 * kSqrt2 * std::numbers::inv_sqrtpi_v<float>;  // (1 + tanh u) / 2 = sigmoid(2u)
  switch (activation) {
    case Activation::kSilu:
      return kernels.swish(x, count, 1, 0);
    case Activation::kQuickGelu:
      return kernels.swish(x, count, 1.702f, 0);
    case Activation::kGeluTanh:
      return kernels.swish(x, count, kTanhSlope, kTanhSlope * 0.044715f);
    case Activation::kGeluErf:
      return map_in_place(x, count, [](float v) { return v * (1 + std::erf(v / kSqrt2)) / 2; });
    case Activation::kRelu:
      return map_in_place(x, count, [](float v) { return std::max(v, 0.f); });
    case Activation::kRelu2:
      return map_in_place(x, count, [](float v) { return v * std::max(v, 0.f); });
  }
}

void soft_cap(float* x, size_t count, float limit) {
  if (limit) map_in_place(x, count, [&](float v) { return limit * std::tanh(v / limit); });
}

void clip(float* x, size_t count, float limit) {
  if (limit) map_in_place(x, count, [&](float v) { return std::clamp(v, -limit, limit); });
}

}  // namespace weightcast
