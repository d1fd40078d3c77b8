#pragma once

#include "cpu/ops/op.h"

namespace weightcast {

// A causal convolution, and the few inputs that it remembers.
class CausalConvolution {
 public:
  CausalConvolution(const Convolution& part, Workspace& space)
      : part_(part), space_(space), history_((part.width - 1) * part.channels) {}

  // Calls input(token, row) to have each token's channels written, and gives the results, which live in `scratch`.
  template <class Input>
  Strided<float> run(const Step& step, Scratch& scratch, const Input& input) {
    const auto inputs = scratch.rows(part_.width - 1 + step.tokens, part_.channels);
    space_.for_each(step.tokens, [&](size_t token) { input(token, inputs[part_.width - 1 + token]); });
    const auto results = scratch.rows(step.tokens, part_.channels);
    convolve(step, inputs, results);
    return results;
  }

  size_t bytes() const { return history_.size() * sizeof(float); }

 private:
  void convolve(const Step& step, Strided<float> inputs, Strided<float> results);

  const Convolution& part_;
  Workspace& space_;
  std::vector<float> history_;  // [width - 1, channels]
};

}  // namespace weightcast
