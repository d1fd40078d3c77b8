#include "cpu/mlp.h"

#include <algorithm>
#include <utility>

#include "cpu/elementwise.h"

namespace weightcast {

void Mlp::run(const MlpConfig& config, const MlpWeights& weights, const float* x, size_t tokens, float* out) {
  if (!config.experts) return run_expert(config, weights.experts.front(), x, tokens, out);
  const size_t dim = weights.router.weight.columns;
  route(config, weights.router, x, tokens);
  std::fill_n(out, tokens * dim, 0.f);
  // Each expert runs once on all of its tokens, so that its weights are read once for the batch.
  float* gathered = gathered_.reserve(tokens * dim);
  for (size_t expert = 0; expert < config.experts; ++expert) {
    const std::vector<Route>& routes = routes_[expert];
    if (routes.empty()) continue;
    for (size_t i = 0; i < routes.size(); ++i) std::copy_n(x + routes[i].token * dim, dim, gathered + i * dim);
    run_expert(config, weights.experts[expert], gathered, routes.size(), gathered);
    for (size_t i = 0; i < routes.size(); ++i)
      kernels_.mix(&routes[i].weight, gathered + i * dim, 1, dim, out + routes[i].token * dim);
  }
}

void Mlp::run_expert(const MlpConfig& config, const Expert& expert, const float* x, size_t tokens, float* out) {
  const size_t width = config.width;
  float *gate = gate_.reserve(config.gated ? tokens * width : 0), *up = up_.reserve(tokens * width);
  matmul_.run(x, tokens, {{expert.up, up}, {expert.gate, gate}});
  pool_.run(tokens, [&](size_t token, size_t) {
    activate(kernels_, config.activation, (config.gated ? gate : up) + token * width, width);
    if (config.gated)
      for (size_t i = token * width; i < (token + 1) * width; ++i) up[i] *= gate[i];
  });
  matmul_.run(up, tokens, {{expert.down, out}});
}

void Mlp::route(const MlpConfig& config, const Linear& router, const float* x, size_t tokens) {
  float* all = probabilities_.reserve(tokens * config.experts);
  matmul_.run(x, tokens, {{router, all}});
  routes_.assign(config.experts, {});
  std::vector<size_t> chosen(config.active_experts);
  for (size_t token = 0; token < tokens; ++token) {
    float* probabilities = all + token * config.experts;
    kernels_.softmax(probabilities, config.experts);
    float total = 0;
    for (size_t& expert : chosen) {
      // A NaN from damaged weights compares with nothing, so max_element alone could choose an expert twice.
      expert = size_t(std::find_if(probabilities, probabilities + config.experts, [](float p) { return p != -1; }) -
                      probabilities);
      expert = size_t(std::max_element(probabilities + expert, probabilities + config.experts) - probabilities);
      routes_[expert].push_back({token, probabilities[expert]});
      total += std::exchange(probabilities[expert], -1.f);
    }
    if (config.renormalize)
      for (size_t expert : chosen) routes_[expert].back().weight /= total;
  }
}

}  // namespace weightcast
