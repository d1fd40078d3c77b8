#pragma once

#include "model/binder.h"

namespace weightcast {

// RMSNorm, or LayerNorm if `centered`.
struct Norm {
  float eps = 0;
  bool centered = false, has_gain = true, offset = false, has_bias = false;

  size_t width = 0;
  std::vector<float> gain, bias;  // the gain has its offset added

  // A copy of this norm with the tensors of `module`.
  Norm bound(Binder& binder, const std::string& module, size_t channels) const {
    Norm result = *this;
    result.width = channels;
    if (has_gain) result.gain = binder.floats(module, "weight", {channels});
    if (has_bias) result.bias = binder.floats(module, "bias", {channels});
    if (offset)
      for (float& value : result.gain) value += 1;
    return result;
  }
};

using OptionalNorm = std::optional<Norm>;

inline OptionalNorm bound(const OptionalNorm& norm, Binder& binder, const std::string& module, size_t channels) {
  return norm ? OptionalNorm(norm->bound(binder, module, channels)) : std::nullopt;
}

}  // namespace weightcast
