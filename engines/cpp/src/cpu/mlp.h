#pragma once

#include <vector>

#include "cpu/matmul.h"

namespace weightcast {

// A feed-forward block, dense or a mixture of experts.
class Mlp {
 public:
  Mlp(const Kernels& kernels, ThreadPool& pool, Matmul& matmul) : kernels_(kernels), pool_(pool), matmul_(matmul) {}

  // x and out are [tokens, dim].
  void run(const MlpConfig& config, const MlpWeights& weights, const float* x, size_t tokens, float* out);

 private:
  struct Route {
    size_t token;
    float weight;
  };

  void run_expert(const MlpConfig& config, const Expert& expert, const float* x, size_t tokens, float* out);
  void route(const MlpConfig& config, const Linear& router, const float* x, size_t tokens);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Matmul& matmul_;
  std::vector<std::vector<Route>> routes_;  // for each expert, the tokens that chose it
  Buffer gate_, up_, probabilities_, gathered_;
};

}  // namespace weightcast
