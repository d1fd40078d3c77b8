#pragma once

#include <cstddef>
#include <vector>

namespace weightcast {

// Rotary positions. docs/reference/yalm.md gives the rule of each kind of scaling.
struct Rope {
  enum class Scaling { kNone, kLinear, kDynamic, kLlama3, kYarn, kLongRope };

  size_t dims = 0;  // 0: no rope
  size_t still_pairs = 0;
  bool interleaved = false;  // whether channel 2i turns with 2i + 1, or else i with i + dims / 2
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1, magnitude = 1;
  size_t original_context = 0;
  double low_freq_factor = 0, high_freq_factor = 0;  // llama3
  double beta_fast = 0, beta_slow = 0;               // yarn
  bool truncate = false;                             // yarn
  std::vector<double> short_factors, long_factors;   // longrope

  bool operator==(const Rope&) const = default;

  void check(size_t head_dim) const;

  // Radians per position for each pair of channels, in a sequence of `length` tokens.
  std::vector<double> frequencies(size_t length) const;
};

}  // namespace weightcast
