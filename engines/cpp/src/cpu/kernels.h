#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/matrix.h"

namespace weightcast {

// The most rows whose sums a kernel keeps for each token of a batch.
inline constexpr size_t kPanelRows = 64;
// The largest zero of int4, in quarter steps. Adding it keeps a code from which its zero was taken unsigned.
inline constexpr int32_t kFoldedZero = 63;

// One token's inputs to a block of int4 weights: each is `scale` times a code, and together they add up to `sum`.
struct Int8Group {
  int8_t codes[kBlockColumns];
  float scale, sum;
  int32_t folded_sum;  // of the codes, times kFoldedZero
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

// A way to multiply a batch by weights. It takes the inputs in groups of its own type.
struct Multiplier {
  size_t group_columns, group_bytes;
  // Turns x[tokens, count] into a group for each token, which zeros fill up.
  void (*pack)(Strided<const float> x, size_t tokens, size_t count, void* groups);
  // y[tokens, rows] = x[groups in a row, tokens] times the weights. `sums` has room for kPanelRows floats a token.
  void (*multiply)(const Matrix& weights, const void* x, size_t tokens, float* sums, Strided<float> y);
};

// Every loop whose speed matters, compiled for one instruction set.
struct Kernels {
  std::string_view name;
  Multiplier panels, int4;  // panels take every other format

  // y = weights x. This and `widen` take every format but int4.
  void (*matvec)(const Matrix& weights, const float* x, float* y);
  // Converts `count` weights of a row to floats. `column` is a multiple of kGroup.
  void (*widen)(const Matrix& weights, size_t row, size_t column, size_t count, float* out);
  // For small matrices. No result depends on the rows that it is computed with.
  void (*add_product)(const FloatProduct& product);
  void (*recur)(const RecurrenceStep& step);
  // x = softmax(x)
  void (*softmax)(float* x, size_t count);
  // x = x sigmoid(linear x + cubic x³), which is SiLU and two kinds of GELU
  void (*swish)(float* x, size_t count, float linear, float cubic);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();
// The fastest, if `name` is empty.
const Kernels& choose_kernels(std::string_view name);

}  // namespace weightcast
