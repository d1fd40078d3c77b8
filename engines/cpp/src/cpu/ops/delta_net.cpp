#include <algorithm>
#include <cmath>

#include "cpu/elementwise.h"
#include "cpu/ops/convolution.h"

namespace weightcast {
namespace {

class DeltaNetOp final : public CpuOp {
 public:
  DeltaNetOp(const DeltaNet& part, Workspace& space)
      : part_(part),
        space_(space),
        convolution_(part.conv, space),
        key_width_(part.key_heads * part.key_dim),
        value_width_(part.value_heads * part.value_dim) {
    states_.reserve(value_width_ * part.key_dim);
  }

  size_t state_bytes() const override { return convolution_.bytes() + value_width_ * part_.key_dim * sizeof(float); }

  void run(const Step& step, const float* x, float* out) override {
    const size_t tokens = step.tokens;
    Scratch scratch(space_);
    const auto q = scratch.results(part_.q, tokens), k = scratch.results(part_.k, tokens);
    const auto v = scratch.results(part_.v, tokens), gate = scratch.results(part_.gate, tokens);
    const auto betas = scratch.results(part_.beta, tokens), time_steps = scratch.results(part_.step, tokens);
    space_.matmul.run({{part_.q, x, tokens, q.data},
                       {part_.k, x, tokens, k.data},
                       {part_.v, x, tokens, v.data},
                       {part_.gate, x, tokens, gate.data},
                       {part_.beta, x, tokens, betas.data},
                       {part_.step, x, tokens, time_steps.data}});
    const auto mixed = convolution_.run(step, scratch, [&](size_t token, float* row) {
      for (const Strided<float>& each : {q, k, v}) row = std::copy_n(each[token], each.stride, row);
    });
    space_.for_each(tokens, [&](size_t token) { activate_and_scale(mixed[token]); });

    const auto results = scratch.rows(tokens, value_width_);
    space_.for_each(part_.value_heads, [&](size_t head) { scan(step, head, mixed, betas, time_steps, results); });
    space_.for_each(tokens, [&](size_t token) {
      for (float* head = results[token]; head < results[token + 1]; head += part_.value_dim)
        normalize(part_.norm, head, head);
      activate(space_.kernels, Activation::kSilu, gate[token], value_width_);
      multiply_by(gate[token], results[token], value_width_);
    });
    space_.matmul.run({{part_.out, results.data, tokens, out}});
  }

 private:
  // `row` is q, k and v. The heads of k get a length of 1, and those of q one of key_dim ** -0.5.
  void activate_and_scale(float* row) const {
    constexpr float kEpsilon = 1e-6f;
    activate(space_.kernels, Activation::kSilu, row, part_.conv.channels);
    for (float* head = row; head < row + 2 * key_width_; head += part_.key_dim)
      scale_by(1 / std::sqrt(sum_of_squares(head, part_.key_dim) + kEpsilon), head, part_.key_dim);
    scale_by(1 / std::sqrt(float(part_.key_dim)), row, key_width_);
  }

  // Takes one value head through the tokens. Each value becomes the correction that the state takes in.
  void scan(const Step& step, size_t head, Strided<float> mixed, Strided<float> betas, Strided<float> time_steps,
            Strided<float> results) {
    const size_t height = part_.key_dim, size = part_.value_dim;
    const size_t key_head = head / (part_.value_heads / part_.key_heads);
    const float rate = std::exp(part_.decay[head]);
    float* state = states_.data() + head * height * size;
    if (step.position == 0) std::fill_n(state, height * size, 0.f);
    for (size_t token = 0; token < step.tokens; ++token) {
      const float *query = mixed[token] + key_head * height, *key = query + key_width_;
      float *value = mixed[token] + 2 * key_width_ + head * size, *result = results[token] + head * size;
      const float decay = std::exp(-rate * softplus(time_steps[token][head])), beta = sigmoid(betas[token][head]);
      std::fill_n(result, size, 0.f);
      space_.kernels.add_product({1, height, size, {key, 0}, {state, size}, {result, 0}});
      for (size_t i = 0; i < size; ++i) value[i] = beta * (value[i] - decay * result[i]);
      space_.kernels.recur({height, size, decay, key, value, query, state, result});
    }
  }

  const DeltaNet& part_;
  Workspace& space_;
  CausalConvolution convolution_;
  size_t key_width_, value_width_;
  Buffer states_;  // [value_heads, key_dim, value_dim]
};

}  // namespace

std::unique_ptr<CpuOp> make_op(const DeltaNet& part, Workspace& space, size_t) {
  return std::make_unique<DeltaNetOp>(part, space);
}

}  // namespace weightcast
