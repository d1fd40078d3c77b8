#include "cpu/elementwise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace weightcast {
namespace {

// Separate partial sums let the compiler use vectors without reordering any addition.
template <class Term>
float mean_of(const float* x, size_t count, Term term) {
  constexpr size_t kPartials = 16;
  float partials[kPartials] = {};
  size_t i = 0;
  for (; i + kPartials <= count; i += kPartials)
    for (size_t lane = 0; lane < kPartials; ++lane) partials[lane] += term(x[i + lane]);
  for (; i < count; ++i) partials[0] += term(x[i]);
  return std::accumulate(partials, partials + kPartials, 0.f) / float(count);
}

template <class Function>
void map_in_place(float* x, size_t count, Function function) {
  std::transform(x, x + count, x, function);
}

}  // namespace

void normalize(const NormConfig& config, const Norm& norm, const float* x, float* out) {
  const size_t width = norm.gain.size();
  const float mean = config.centered ? mean_of(x, width, [](float v) { return v; }) : 0;
  const float scale = 1 / std::sqrt(mean_of(x, width, [&](float v) { return (v - mean) * (v - mean); }) + config.eps);
  for (size_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale * norm.gain[i];
  for (size_t i = 0; i < norm.bias.size(); ++i) out[i] += norm.bias[i];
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
