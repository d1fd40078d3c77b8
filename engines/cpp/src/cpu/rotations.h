#pragma once

#include <array>

#include "model/parts/rope.h"

namespace weightcast {

// The cosines and sines of one rope for one batch. Layers with the same rope share them.
class Rotations {
 public:
  explicit Rotations(const Rope& of) : rope(of) {}

  // Does nothing if it has this batch already.
  void tabulate(size_t position, size_t tokens, size_t sequence_length);
  // Turns the first rope.dims channels of `head`, for a token of the batch.
  void rotate(size_t token, float* head) const;

  const Rope& rope;

 private:
  std::array<size_t, 3> batch_ = {};
  std::vector<float> cosines_, sines_;  // [tokens, pairs]
};

}  // namespace weightcast
