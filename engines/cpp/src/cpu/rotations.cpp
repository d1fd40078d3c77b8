#include "cpu/rotations.h"

#include <cmath>

namespace weightcast {
namespace {

template <size_t Stride>
void turn_pairs(const float* cosines, const float* sines, size_t pairs, float* firsts, float* seconds) {
  for (size_t i = 0; i < pairs; ++i) {
    const float first = firsts[i * Stride], second = seconds[i * Stride];
    firsts[i * Stride] = first * cosines[i] - second * sines[i];
    seconds[i * Stride] = first * sines[i] + second * cosines[i];
  }
}

}  // namespace

void Rotations::tabulate(size_t position, size_t tokens, size_t sequence_length) {
  const std::array batch{position, tokens, sequence_length};
  if (batch == batch_) return;
  const std::vector<double> frequencies = rope.frequencies(sequence_length);
  cosines_.resize(tokens * frequencies.size());
  sines_.resize(cosines_.size());
  for (size_t i = 0; i < cosines_.size(); ++i) {
    const double angle = double(position + i / frequencies.size()) * frequencies[i % frequencies.size()];
    cosines_[i] = float(rope.magnitude * std::cos(angle));
    sines_[i] = float(rope.magnitude * std::sin(angle));
  }
  batch_ = batch;
}

void Rotations::rotate(size_t token, float* head) const {
  const size_t pairs = rope.dims / 2;
  const float *cosines = cosines_.data() + token * pairs, *sines = sines_.data() + token * pairs;
  if (rope.interleaved) return turn_pairs<2>(cosines, sines, pairs, head, head + 1);
  turn_pairs<1>(cosines, sines, pairs, head, head + pairs);
}

}  // namespace weightcast
