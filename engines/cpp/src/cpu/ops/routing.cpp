#include "cpu/ops/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

using Indices = std::vector<size_t>;

Indices index_range(size_t first, size_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

// The best `count` of `candidates`, in order. Ties go by `second`, and then to the earlier. Unlike a sort, it is safe
// with the NaN of damaged weights.
Indices best_of(Indices candidates, size_t count, const float* first, const float* second) {
  const auto is_worse = [&](size_t a, size_t b) {
    return first[a] < first[b] || (first[a] == first[b] && second[a] < second[b]);
  };
  for (auto next = candidates.begin(); next < candidates.begin() + ptrdiff_t(count); ++next) {
    const auto best = std::max_element(next, candidates.end(), is_worse);
    std::rotate(next, best, best + 1);
  }
  candidates.resize(count);
  return candidates;
}

Indices in_best_groups(const Router& router, const std::vector<float>& merits) {
  if (router.groups == 1) return index_range(0, merits.size());
  const size_t size = merits.size() / router.groups;
  std::vector<float> totals(router.groups);
  for (size_t group = 0; group < router.groups; ++group)
    for (size_t expert :
         best_of(index_range(group * size, size), router.counted_in_group, merits.data(), merits.data()))
      totals[group] += merits[expert];
  Indices experts;
  for (size_t group : best_of(index_range(0, router.groups), router.active_groups, totals.data(), totals.data()))
    for (size_t expert : index_range(group * size, size)) experts.push_back(expert);
  std::sort(experts.begin(), experts.end());
  return experts;
}

std::vector<Pick> pick_by_score(const Kernels& kernels, const Experts& experts, const float* logits) {
  const Router& router = experts.router;
  std::vector<float> scores(logits, logits + experts.count);
  if (router.score == Router::Score::kSoftmax) kernels.softmax(scores.data(), scores.size());
  if (router.score == Router::Score::kSigmoid) std::transform(scores.begin(), scores.end(), scores.begin(), sigmoid);
  std::vector<float> merits = scores;
  add_scaled(1, router.selection_bias.data(), merits.data(), router.selection_bias.size());
  std::vector<Pick> picks;
  // Large logits all have a sigmoid of 1, so they break its ties.
  for (size_t expert : best_of(in_best_groups(router, merits), experts.active, merits.data(), logits))
    picks.push_back({expert, scores[expert]});
  return picks;
}

// Each pick weighs its share in a softmax over the logits that are left, and that are near its own.
std::vector<Pick> pick_by_sparse_mixer(const Experts& experts, const float* logits) {
  Indices left = index_range(0, experts.count);
  std::vector<Pick> picks;
  for (size_t expert : best_of(left, experts.active, logits, logits)) {
    const float best = logits[expert];
    float total = 0;
    for (size_t other : left) {
      const float near = 2 * experts.router.mixer_epsilon * std::max(std::abs(logits[other]), best);
      if (best - logits[other] <= near) total += std::exp(logits[other] - best);
    }
    picks.push_back({expert, 1 / total});
    std::erase(left, expert);
  }
  return picks;
}

}  // namespace

std::vector<Pick> pick_experts(const Kernels& kernels, const Experts& experts, const float* logits) {
  const Router& router = experts.router;
  std::vector<Pick> picks = router.score == Router::Score::kSparseMixer ? pick_by_sparse_mixer(experts, logits)
                                                                        : pick_by_score(kernels, experts, logits);
  float total = 1e-20f;  // Every sigmoid may be 0.
  for (const Pick& pick : picks) total += pick.weight;
  for (Pick& pick : picks) {
    if (router.renormalize) pick.weight /= total;
    if (router.has_expert_scales) pick.weight *= router.expert_scales[pick.expert];
    pick.weight *= router.scale;
  }
  return picks;
}

}  // namespace weightcast
