#include "cpu/cpu_backend.h"

#include "base/error.h"
#include "cpu/attention.h"
#include "cpu/elementwise.h"
#include "cpu/mlp.h"

namespace weightcast {
namespace {

constexpr size_t kMaxThreads = 1024;

// The forward pass. Activations are floats whatever the weights are, so a result is as exact as the file.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Model& model, size_t threads, const Kernels& kernels)
      : config_(model.config),
        weights_(model.weights),
        kernels_(kernels),
        pool_(threads),
        matmul_(kernels, pool_),
        attention_(model, kernels, pool_, matmul_),
        mlp_(kernels, pool_, matmul_) {}

  size_t max_batch() const override { return 128; }

  std::span<const float> forward(const Batch& batch) override {
    const size_t tokens = batch.ids.size();
    float* x = residual_.reserve(tokens * config_.dim);
    embed(batch, x);
    for (size_t layer = 0; layer < config_.layers.size(); ++layer) block(layer, batch, x);
    if (!batch.logit_rows) return {};
    return logits(x + (tokens - batch.logit_rows) * config_.dim, batch.logit_rows);
  }

 private:
  void embed(const Batch& batch, float* x) {
    const size_t tokens = batch.ids.size(), dim = config_.dim, width = weights_.embed.columns;
    float* rows = config_.projected_from ? normed_.reserve(tokens * width) : x;
    for (size_t token = 0; token < tokens; ++token)
      kernels_.widen(weights_.embed, size_t(batch.ids[token]), 0, width, rows + token * width);
    for (size_t i = 0; i < tokens * width; ++i) rows[i] *= config_.embedding_scale;
    if (config_.projected_from) matmul_.run(rows, tokens, {{weights_.project_in, x}});
    if (!config_.learned_positions) return;
    float* positions = branch_.reserve(tokens * dim);
    for (size_t token = 0; token < tokens; ++token)
      kernels_.widen(weights_.positions, batch.position + token, 0, dim, positions + token * dim);
    join({}, positions, tokens, x);
  }

  void block(size_t layer, const Batch& batch, float* x) {
    const auto& [attention, mlp] = weights_.layers[layer];
    const size_t tokens = batch.ids.size();
    const Placement placement = config_.norm.placement;
    float* input = placement == Placement::kPost ? x : normed_.reserve(tokens * config_.dim);
    float* branch = branch_.reserve(tokens * config_.dim);

    if (placement != Placement::kPost) norm(attention.norm, x, tokens, input);
    attention_.run(layer, batch, input, branch);
    join(attention.out_norm, branch, tokens, x);
    if (placement == Placement::kPost) norm(attention.norm, x, tokens, x);

    if (placement == Placement::kPre) norm(mlp.norm, x, tokens, input);
    mlp_.run(config_.layers[layer].mlp, mlp, input, tokens, branch);
    join(mlp.out_norm, branch, tokens, x);
    if (placement == Placement::kPost) norm(mlp.norm, x, tokens, x);
  }

  std::span<const float> logits(float* x, size_t rows) {
    if (config_.norm.final) norm(weights_.final_norm, x, rows, x);
    float* input = config_.projected_from ? normed_.reserve(rows * config_.projected_from) : x;
    if (config_.projected_from) matmul_.run(x, rows, {{weights_.project_out, input}});
    const size_t width = config_.vocab_size;
    float* out = logits_.reserve(rows * width);
    matmul_.run(input, rows, {{weights_.head, out}});
    pool_.run(rows, [&](size_t row, size_t) { soft_cap(out + row * width, width, config_.logit_soft_cap); });
    return {out, rows * width};
  }

  void norm(const Norm& weights, const float* x, size_t tokens, float* out) {
    pool_.run(tokens, [&](size_t token, size_t) {
      normalize(config_.norm, weights, x + token * config_.dim, out + token * config_.dim);
    });
  }

  // Adds a branch to the residual, through its own norm if it has one.
  void join(const Norm& out_norm, float* branch, size_t tokens, float* x) {
    if (!out_norm.gain.empty()) norm(out_norm, branch, tokens, branch);
    pool_.run(tokens, [&](size_t token, size_t) {
      for (size_t i = token * config_.dim, end = i + config_.dim; i < end; ++i) x[i] += branch[i];
    });
  }

  const Config& config_;
  const Weights& weights_;
  const Kernels& kernels_;
  ThreadPool pool_;
  Matmul matmul_;
  Attention attention_;
  Mlp mlp_;
  Buffer residual_, normed_, branch_, logits_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const Model& model, size_t threads, std::string_view kernels) {
  if (threads > kMaxThreads) fail("at most ", kMaxThreads, " threads can be used, not ", threads);
  return std::make_unique<CpuBackend>(model, threads ? threads : available_threads(), choose_kernels(kernels));
}

}  // namespace weightcast
