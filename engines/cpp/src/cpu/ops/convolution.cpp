#include "cpu/ops/convolution.h"

#include <algorithm>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

class ShortConvOp final : public CpuOp {
 public:
  ShortConvOp(const ShortConv& part, Workspace& space) : part_(part), space_(space), convolution_(part.conv, space) {}

  size_t state_bytes() const override { return convolution_.bytes(); }

  void run(const Step& step, const float* x, float* out) override {
    const size_t dim = part_.conv.channels;
    Scratch scratch(space_);
    const auto projected = scratch.results(part_.in, step.tokens);  // B, C and x
    space_.matmul.run({{part_.in, x, step.tokens, projected.data}});
    const auto mixed = convolution_.run(step, scratch, [&](size_t token, float* row) {
      std::copy_n(projected[token], dim, row);
      multiply_by(projected[token] + 2 * dim, row, dim);
    });
    space_.for_each(step.tokens, [&](size_t token) { multiply_by(projected[token] + dim, mixed[token], dim); });
    space_.matmul.run({{part_.out, mixed.data, step.tokens, out}});
  }

 private:
  const ShortConv& part_;
  Workspace& space_;
  CausalConvolution convolution_;
};

}  // namespace

// The first rows of `inputs` are left free for the history.
void CausalConvolution::convolve(const Step& step, Strided<float> inputs, Strided<float> results) {
  if (step.position == 0) std::fill(history_.begin(), history_.end(), 0.f);
  std::copy(history_.begin(), history_.end(), inputs.data);
  space_.for_each(step.tokens, [&](size_t token) {
    float* result = results[token];
    std::fill_n(result, part_.channels, 0.f);
    std::copy(part_.bias.begin(), part_.bias.end(), result);
    for (size_t tap = 0; tap < part_.width; ++tap) {
      const float *weights = &part_.taps[tap * part_.channels], *input = inputs[token + tap];
      for (size_t i = 0; i < part_.channels; ++i) result[i] += weights[i] * input[i];
    }
  });
  std::copy_n(inputs[step.tokens], history_.size(), history_.begin());
}

std::unique_ptr<CpuOp> make_op(const ShortConv& part, Workspace& space, size_t) {
  return std::make_unique<ShortConvOp>(part, space);
}

}  // namespace weightcast
