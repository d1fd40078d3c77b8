#pragma once

#include "cpu/kernels.h"
#include "model/parts/feed_forward.h"

namespace weightcast {

struct Pick {
  size_t expert;
  float weight;
};

// One token's experts, from the router's logits.
std::vector<Pick> pick_experts(const Kernels& kernels, const Experts& experts, const float* logits);

}  // namespace weightcast
