#include <algorithm>
#include <cmath>

#include "cpu/elementwise.h"
#include "cpu/ops/convolution.h"

namespace weightcast {
namespace {

class Mamba2Op final : public CpuOp {
 public:
  Mamba2Op(const Mamba2& part, Workspace& space)
      : part_(part), space_(space), convolution_(part.conv, space), width_(part.heads * part.head_dim) {
    states_.reserve(width_ * part.state_size);
  }

  size_t state_bytes() const override { return convolution_.bytes() + width_ * part_.state_size * sizeof(float); }

  void run(const Step& step, const float* x, float* out) override {
    const size_t tokens = step.tokens, channels = part_.conv.channels;
    Scratch scratch(space_);
    const auto projected = scratch.results(part_.in, tokens);  // the gate, the convolution's input and the time steps
    space_.matmul.run({{part_.in, x, tokens, projected.data}});
    const auto mixed = convolution_.run(
        step, scratch, [&](size_t token, float* row) { std::copy_n(projected[token] + width_, channels, row); });
    space_.for_each(tokens, [&](size_t token) { activate(space_.kernels, Activation::kSilu, mixed[token], channels); });

    const auto results = scratch.rows(tokens, width_), stepped = scratch.rows(part_.heads, part_.head_dim);
    const Strided<float> time_steps{projected.data + width_ + channels, projected.stride};
    space_.for_each(part_.heads, [&](size_t head) { scan(step, head, mixed, time_steps, results, stepped[head]); });
    space_.for_each(tokens, [&](size_t token) {
      activate(space_.kernels, Activation::kSilu, projected[token], width_);
      multiply_by(projected[token], results[token], width_);
      normalize(part_.norm, results[token], results[token], part_.norm_groups);
    });
    space_.matmul.run({{part_.out, results.data, tokens, out}});
  }

 private:
  // Takes one head through the tokens. A row of `mixed` is x, each group's B, and each group's C.
  void scan(const Step& step, size_t head, Strided<float> mixed, Strided<float> time_steps, Strided<float> results,
            float* stepped) {
    const size_t size = part_.head_dim, height = part_.state_size, group = head / (part_.heads / part_.groups);
    const float rate = std::exp(part_.decay[head]);
    float* state = states_.data() + head * height * size;
    if (step.position == 0) std::fill_n(state, height * size, 0.f);
    for (size_t token = 0; token < step.tokens; ++token) {
      float time = std::max(softplus(time_steps[token][head] + part_.step_bias[head]), part_.least_step);
      if (part_.most_step) time = std::min(time, part_.most_step);
      const float *x = mixed[token] + head * size, *b = mixed[token] + width_ + group * height;
      const float* c = b + part_.groups * height;
      float* result = results[token] + head * size;
      for (size_t i = 0; i < size; ++i) stepped[i] = time * x[i];
      space_.kernels.recur({height, size, std::exp(-time * rate), b, stepped, c, state, result});
      add_scaled(part_.skip[head], x, result, size);
    }
  }

  const Mamba2& part_;
  Workspace& space_;
  CausalConvolution convolution_;
  size_t width_;
  Buffer states_;  // [heads, state_size, head_dim]
};

}  // namespace

std::unique_ptr<CpuOp> make_op(const Mamba2& part, Workspace& space, size_t) {
  return std::make_unique<Mamba2Op>(part, space);
}

}  // namespace weightcast
