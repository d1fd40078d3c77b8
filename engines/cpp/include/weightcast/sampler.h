#pragma once

#include <cstdint>
#include <random>
#include <span>

namespace weightcast {

// Draws the next token. A temperature of 0 takes the likeliest.
class Sampler {
 public:
  Sampler(double temperature, double top_p, uint64_t seed);
  int sample(std::span<const float> logits);

 private:
  double temperature_, top_p_;
  std::mt19937_64 random_;
};

double log_probability(std::span<const float> logits, int id);

}  // namespace weightcast
