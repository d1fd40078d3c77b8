#include "weightcast/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "base/error.h"

namespace weightcast {
namespace {

using Candidates = std::vector<std::pair<double, int>>;

// Keeps the likeliest candidates that hold `top_p` of the `total` weight, and returns their weight.
double keep_nucleus(Candidates& candidates, double total, double top_p) {
  // Those below this bound cannot add up to 1 - top_p, so they need no sorting.
  const double bound = total * (1 - top_p) / double(candidates.size());
  std::erase_if(candidates, [&](const auto& candidate) { return candidate.first < std::min(bound, 1.0); });
  std::sort(candidates.begin(), candidates.end(), std::greater());
  double kept = 0;
  size_t count = 0;
  while (count < candidates.size() && kept < top_p * total) kept += candidates[count++].first;
  candidates.resize(count);
  return kept;
}

}  // namespace

Sampler::Sampler(double temperature, double top_p, uint64_t seed)
    : temperature_(temperature), top_p_(top_p), random_(seed) {
  if (!(temperature >= 0)) fail("the temperature must be 0 or more");
  if (!(top_p > 0 && top_p <= 1)) fail("top-p must be above 0 and at most 1");
}

int Sampler::sample(std::span<const float> logits) {
  const auto best = std::max_element(logits.begin(), logits.end());
  if (temperature_ == 0) return int(best - logits.begin());
  Candidates candidates;
  double total = 0;
  for (float logit : logits) {
    candidates.emplace_back(std::exp((double(logit) - *best) / temperature_), int(candidates.size()));
    total += candidates.back().first;
  }
  if (top_p_ < 1) total = keep_nucleus(candidates, total, top_p_);
  // Not uniform_real_distribution, whose results differ between standard libraries.
  double left = double(random_() >> 11) * 0x1p-53 * total;
  for (const auto& [weight, id] : candidates)
    if ((left -= weight) < 0) return id;
  return int(best - logits.begin());
}

double log_probability(std::span<const float> logits, int id) {
  const float best = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (float logit : logits) total += std::exp(logit - best);
  return logits[size_t(id)] - best - std::log(total);
}

}  // namespace weightcast
