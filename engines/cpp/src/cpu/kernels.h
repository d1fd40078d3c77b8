#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/matrix.h"

namespace weightcast {

// The columns in one panel of widened weights. A panel stays in the first-level cache while tokens stream past it.
inline constexpr size_t kPanelDepth = 256;
inline constexpr size_t kInt4Sums = 2 * kBlockRows;

// One token's inputs to a block of int4 weights: each is `scale` times a code, and together they add up to `sum`.
struct Int8Group {
  int8_t codes[kBlockColumns];
  float scale, sum;
};

// Rows of floats at a fixed distance from each other.
template <class Float>
struct Strided {
  Float* data;
  size_t stride;

  Float* operator[](size_t row) const { return data + row * stride; }
};

// out[height, width] += left[height, depth] right[depth, width]
struct FloatProduct {
  size_t height, depth, width;
  Strided<const float> left, right;
  Strided<float> out;
  const float* ahead = nullptr;  // the next product's `right`, to fetch meanwhile
};

// One step of a linear recurrence: state = decay state + outer(key, value), and then out = query state.
struct RecurrenceStep {
  size_t height, width;  // of the state
  float decay;
  const float *key, *value, *query;
  float *state, *out;
};

// Every loop whose speed matters, compiled for one instruction set.
struct Kernels {
  std::string_view name;
  size_t tile_rows, tile_tokens;

  // y = weights x. This and `widen` take every format but int4.
  void (*matvec)(const Matrix& weights, const float* x, float* y);
  // Converts `count` weights of a row to floats. `column` is a multiple of kGroup.
  void (*widen)(const Matrix& weights, size_t row, size_t column, size_t count, float* out);
  // sums[tile_rows, tile_tokens] += panel[tile_rows, kPanelDepth] x[depth, tile_tokens], over the first `depth`
  // columns. Meanwhile it fetches the `ahead_count` addresses in `ahead`, spread out so that no arithmetic waits for
  // them.
  void (*tile)(const float* panel, const float* x, size_t depth, float* sums, const char* const* ahead,
               size_t ahead_count);
  // For small matrices. No result depends on the rows that it is computed with.
  void (*add_product)(const FloatProduct& product);
  void (*recur)(const RecurrenceStep& step);
  // x = softmax(x)
  void (*softmax)(float* x, size_t count);
  // x = x sigmoid(linear x + cubic x³), which is SiLU and two kinds of GELU
  void (*swish)(float* x, size_t count, float linear, float cubic);
  // Rounds x[tokens, count] into a group for each token, which zeros fill up.
  void (*round_to_int8)(Strided<const float> x, size_t tokens, size_t count, Int8Group* groups);
  // y[tokens, rows] = x[blocks in a tile, tokens] times int4 weights. `sums` has room for kInt4Sums floats a token.
  void (*multiply_int4)(const Matrix& weights, const Int8Group* x, size_t tokens, float* sums, Strided<float> y);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();
// The fastest, if `name` is empty.
const Kernels& choose_kernels(std::string_view name);

}  // namespace weightcast
