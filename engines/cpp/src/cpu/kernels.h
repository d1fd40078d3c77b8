#pragma once

#include <string_view>
#include <vector>

#include "model/matrix.h"

namespace weightcast {

// The columns in one panel of widened weights. A panel stays in the first-level cache while tokens stream past it.
inline constexpr size_t kPanelDepth = 256;

// Every loop whose speed matters, compiled for one instruction set.
struct Kernels {
  std::string_view name;
  size_t tile_rows, tile_tokens;

  // y = weights x
  void (*matvec)(const Matrix& weights, const float* x, float* y);
  // Converts `count` weights of a row to floats. `column` is a multiple of kGroup.
  void (*widen)(const Matrix& weights, size_t row, size_t column, size_t count, float* out);
  // sums[tile_rows, tile_tokens] += panel[tile_rows, kPanelDepth] x[depth, tile_tokens], over the first `depth`
  // columns. Meanwhile it fetches the `ahead_count` addresses in `ahead`, spread out so that no arithmetic waits for
  // them.
  void (*tile)(const float* panel, const float* x, size_t depth, float* sums, const char* const* ahead,
               size_t ahead_count);
  // out[width] += factors[count] rows[count, width]
  void (*mix)(const float* factors, const float* rows, size_t count, size_t width, float* out);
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
