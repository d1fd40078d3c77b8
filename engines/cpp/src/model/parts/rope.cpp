#include "model/parts/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace weightcast {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double yarn_ramp(const Rope& rope, size_t pair) {
  const double dims = double(rope.dims);
  const auto pair_with = [&](double turns) {
    return dims * std::log(double(rope.original_context) / (kTurn * turns)) / (2 * std::log(rope.theta));
  };
  double first = pair_with(rope.beta_fast), last = pair_with(rope.beta_slow);
  if (rope.truncate) first = std::floor(first), last = std::ceil(last);
  first = std::max(first, 0.0), last = std::min(last, dims - 1);
  return std::clamp((double(pair) - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double scaled_frequency(const Rope& rope, size_t pair, double plain, size_t length) {
  const auto blend = [&](double scaled) { return plain * (1 - scaled + scaled / rope.factor); };
  switch (rope.scaling) {
    case Rope::Scaling::kLinear:
      return plain / rope.factor;
    case Rope::Scaling::kLlama3: {
      const double turns = double(rope.original_context) * plain / kTurn;
      const double span = std::max(rope.high_freq_factor - rope.low_freq_factor, 1e-30);
      return blend(1 - std::clamp((turns - rope.low_freq_factor) / span, 0.0, 1.0));
    }
    case Rope::Scaling::kYarn:
      return blend(yarn_ramp(rope, pair));
    case Rope::Scaling::kLongRope:
      return plain / (length > rope.original_context ? rope.long_factors : rope.short_factors)[pair];
    default:
      return plain;
  }
}

}  // namespace

void Rope::check(size_t head_dim) const {
  if (dims % 2 || dims > head_dim) fail("rope cannot rotate ", dims, " channels of a head of ", head_dim);
  if (still_pairs > dims / 2) fail("rope has ", dims / 2, " pairs, so ", still_pairs, " cannot stand still");
  if (high_freq_factor < low_freq_factor) fail("high_freq_factor is below low_freq_factor");
  if (scaling == Scaling::kLongRope && (short_factors.size() != dims / 2 || long_factors.size() != dims / 2))
    fail("longrope needs ", dims / 2, " short and long factors");
}

std::vector<double> Rope::frequencies(size_t length) const {
  double base = theta;
  if (scaling == Scaling::kDynamic && length > original_context)
    base *= std::pow(factor * double(length) / double(original_context) - factor + 1, double(dims) / double(dims - 2));
  std::vector<double> result(dims / 2);
  for (size_t pair = 0; pair < result.size() - still_pairs; ++pair)
    result[pair] = scaled_frequency(*this, pair, std::pow(base, -2.0 * double(pair) / double(dims)), length);
  return result;
}

}  // namespace weightcast
