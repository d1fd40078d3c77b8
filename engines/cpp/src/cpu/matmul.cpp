#include "cpu/matmul.h"

#include <algorithm>

namespace weightcast {
namespace {

// Below this many tokens, most lanes of a tile would be empty.
constexpr size_t kFewestTiledTokens = 6;
// The sums of this many rows, and one block of tokens, stay in the second-level cache. Every tile height divides it.
constexpr size_t kTaskRows = 240;
constexpr size_t kLineBytes = 64, kMaxPanelLines = 256;

constexpr size_t ceil_div(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }

// Lists the cache lines of the panel at (row, column), and returns their number.
size_t list_panel_lines(const Matrix& weights, size_t row, size_t rows, size_t column, const char** lines) {
  if (column >= weights.columns) return 0;
  const size_t bytes = weight_bytes(weights.format), end = std::min(weights.columns, column + kPanelDepth);
  size_t count = 0;
  for (size_t r = row; r < std::min(weights.rows, row + rows); ++r) {
    const Matrix line = weights.slice(r, 1);
    for (size_t at = column * bytes; at < end * bytes; at += kLineBytes) lines[count++] = line.data + at;
    if (line.scales) lines[count++] = line.scales + column / kGroup * sizeof(float);
  }
  return count;
}

}  // namespace

void Matmul::run(const float* x, size_t tokens, std::initializer_list<Product> products) {
  const Matrix& first = products.begin()->layer.weight;
  if (tokens < kFewestTiledTokens) {
    // Several tokens read the same weights in turn, so those must fit the cache.
    split(products, 4, tokens == 1 ? SIZE_MAX : std::max<size_t>(4, (256 << 10) / first.row_bytes()));
    pool_.run(tasks_.size(), [&](size_t index, size_t) { dot(tasks_[index], x, tokens); });
    return;
  }
  split(products, kernels_.tile_rows, kTaskRows);
  const float* transposed = transpose(x, tokens, first.columns);
  const size_t padded_tokens = ceil_div(tokens, kernels_.tile_tokens) * kernels_.tile_tokens;
  const size_t per_thread = kernels_.tile_rows * kPanelDepth + kTaskRows * padded_tokens;
  float* scratch = scratch_.reserve(pool_.size() * per_thread);
  pool_.run(tasks_.size(), [&](size_t index, size_t thread) {
    multiply(tasks_[index], transposed, tokens, scratch + thread * per_thread);
  });
}

// Tasks shrink as the work runs out: long ones keep the streams from memory going, and short ones let the threads
// finish together.
void Matmul::split(std::initializer_list<Product> products, size_t multiple, size_t most_rows) {
  constexpr size_t kFewestRows = 48;
  size_t left = 0;
  for (const Product& product : products) left += product.layer.weight.rows;
  tasks_.clear();
  for (const auto& [layer, y] : products) {
    for (size_t row = 0, rows = layer.weight.rows; row < rows;) {
      const size_t share = ceil_div(std::max(left / (2 * pool_.size()), kFewestRows), multiple) * multiple;
      const size_t count = std::min({share, most_rows, rows - row});
      tasks_.push_back(
          {layer.weight.slice(row, count), layer.bias.empty() ? nullptr : &layer.bias[row], y + row, rows});
      row += count, left -= count;
    }
  }
}

// x[tokens, columns] becomes [tiles, columns, tile_tokens], padded with zeros.
const float* Matmul::transpose(const float* x, size_t tokens, size_t columns) {
  const size_t width = kernels_.tile_tokens, tiles = ceil_div(tokens, width);
  float* transposed = transposed_.reserve(tiles * columns * width);
  pool_.run(groups_in(columns), [&](size_t group, size_t) {
    const size_t begin = group * kGroup, end = std::min(columns, begin + kGroup);
    for (size_t token = 0; token < tiles * width; ++token) {
      float* lane = transposed + token / width * columns * width + token % width;
      for (size_t k = begin; k < end; ++k) lane[k * width] = token < tokens ? x[token * columns + k] : 0;
    }
  });
  return transposed;
}

void Matmul::dot(const Task& task, const float* x, size_t tokens) const {
  for (size_t token = 0; token < tokens; ++token) {
    float* y = task.y + token * task.y_stride;
    kernels_.matvec(task.weights, x + token * task.weights.columns, y);
    if (task.bias)
      for (size_t row = 0; row < task.weights.rows; ++row) y[row] += task.bias[row];
  }
}

void Matmul::multiply(const Task& task, const float* transposed, size_t tokens, float* scratch) const {
  const Matrix& weights = task.weights;
  const size_t width = kernels_.tile_tokens, tiles = ceil_div(tokens, width);
  float* panel = scratch;
  float* sums = scratch + kernels_.tile_rows * kPanelDepth;  // [tiles, kTaskRows, width]
  for (size_t tile = 0; tile < tiles; ++tile)
    std::fill_n(sums + tile * kTaskRows * width,
                ceil_div(weights.rows, kernels_.tile_rows) * kernels_.tile_rows * width, 0.f);
  for (size_t column = 0; column < weights.columns; column += kPanelDepth)
    for (size_t row = 0; row < weights.rows; row += kernels_.tile_rows)
      multiply_panel(weights, row, column, transposed, tiles, panel, sums);
  for (size_t token = 0; token < tokens; ++token) {
    const float* lane = sums + token / width * kTaskRows * width + token % width;
    float* y = task.y + token * task.y_stride;
    for (size_t row = 0; row < weights.rows; ++row) y[row] = lane[row * width] + (task.bias ? task.bias[row] : 0);
  }
}

void Matmul::multiply_panel(const Matrix& weights, size_t row, size_t column, const float* transposed, size_t tiles,
                            float* panel, float* sums) const {
  const size_t height = kernels_.tile_rows, width = kernels_.tile_tokens;
  const size_t depth = std::min(kPanelDepth, weights.columns - column);
  // A short last panel repeats its last row, and those sums are never read.
  for (size_t r = 0; r < height; ++r)
    kernels_.widen(weights, std::min(row + r, weights.rows - 1), column, depth, panel + r * kPanelDepth);

  // The hardware cannot foresee the next panel, which is a short stretch of each of several rows.
  const char* lines[kMaxPanelLines];
  const bool last = row + height >= weights.rows;
  const size_t count = list_panel_lines(weights, last ? 0 : row + height, height, column + last * kPanelDepth, lines);
  for (size_t tile = 0; tile < tiles; ++tile) {
    const size_t begin = count * tile / tiles, end = count * (tile + 1) / tiles;
    kernels_.tile(panel, transposed + (tile * weights.columns + column) * width, depth,
                  sums + (tile * kTaskRows + row) * width, lines + begin, end - begin);
  }
}

}  // namespace weightcast
