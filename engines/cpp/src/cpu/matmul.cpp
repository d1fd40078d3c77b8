#include "cpu/matmul.h"

#include <algorithm>
#include <utility>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

// Below this many tokens, most lanes of a tile would be empty.
constexpr size_t kFewestTiledTokens = 6;
// The sums of this many rows, and one block of tokens, stay in the second-level cache. Every tile height divides it.
constexpr size_t kTaskRows = 240;
constexpr size_t kLineBytes = 64, kMaxPanelLines = 256;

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

void Matmul::run(const std::vector<Product>& products) {
  plan(products);
  prepare_inputs();
  size_t tokens = 0;
  for (const Input& input : inputs_) tokens = std::max(tokens, input.tokens);
  static_assert(kTaskRows >= kInt4Sums);
  const size_t per_thread = kernels_.tile_rows * kPanelDepth + kTaskRows * round_up(tokens, kernels_.tile_tokens);
  float* scratch = scratch_.reserve(pool_.size() * per_thread);
  pool_.run(tasks_.size(),
            [&](size_t index, size_t thread) { run_task(tasks_[index], scratch + thread * per_thread); });
}

// Tasks shrink as the work runs out: long ones keep the streams from memory going, and short ones let the threads
// finish together.
void Matmul::plan(const std::vector<Product>& products) {
  using enum Method;
  constexpr size_t kFewestRows = 48, kCachedBytes = 256 << 10;
  size_t rows_left = 0;
  for (const Product& product : products) rows_left += product.layer.weight.rows;
  inputs_.clear();
  tasks_.clear();
  for (const auto& [layer, x, tokens, y] : products) {
    const Matrix& weights = layer.weight;
    if (!weights) continue;
    const Method method = weights.format == Format::kInt4 ? kIntegers : tokens < kFewestTiledTokens ? kDots : kPanels;
    const Input* last = inputs_.empty() ? nullptr : &inputs_.back();
    if (!last || last->method != method || last->x != x || last->tokens != tokens || last->columns != weights.columns)
      inputs_.push_back({method, x, tokens, weights.columns, 0});

    const size_t multiple = method == kIntegers ? 4 * kBlockRows : method == kPanels ? kernels_.tile_rows : 4;
    size_t most_rows = method == kPanels ? kTaskRows : SIZE_MAX;
    // Several tokens read the same weights in turn, so those must fit the cache.
    if (method == kDots && tokens > 1) most_rows = std::max<size_t>(4, kCachedBytes / weights.row_bytes());
    for (size_t row = 0; row < weights.rows;) {
      const size_t share = round_up(std::max(rows_left / (2 * pool_.size()), kFewestRows), multiple);
      const size_t count = std::min({share, most_rows, weights.rows - row});
      const float* bias = layer.bias.empty() ? nullptr : &layer.bias[row];
      tasks_.push_back({inputs_.size() - 1, weights.slice(row, count), bias, {y + row, weights.rows}});
      row += count, rows_left -= count;
    }
  }
}

void Matmul::prepare_inputs() {
  size_t floats = 0, groups = 0, tokens = 0;
  for (Input& input : inputs_) {
    if (input.method == Method::kPanels)
      input.offset = std::exchange(floats, floats + round_up(input.tokens, kernels_.tile_tokens) * input.columns);
    if (input.method == Method::kIntegers)
      input.offset = std::exchange(groups, groups + input.tokens * ceil_div(input.columns, kBlockColumns));
    tokens += input.method == Method::kDots ? 0 : input.tokens;
  }
  transposed_.reserve(floats);
  if (rounded_.size() < groups) rounded_.resize(groups);
  const size_t shares = tokens < kFewestTiledTokens ? 1 : pool_.size();
  pool_.run(shares, [&](size_t share, size_t) {
    for (const Input& input : inputs_) prepare(input, share, shares);
  });
}

// Takes a share of the columns. For panels x becomes [tiles, columns, tile_tokens], padded with zeros.
void Matmul::prepare(const Input& input, size_t share, size_t shares) {
  const size_t tokens = input.tokens, columns = input.columns, width = kernels_.tile_tokens;
  const size_t groups = ceil_div(columns, kBlockColumns);
  for (size_t group = groups * share / shares; group < groups * (share + 1) / shares; ++group) {
    const size_t begin = group * kBlockColumns, end = std::min(columns, begin + kBlockColumns);
    if (input.method == Method::kIntegers)
      kernels_.round_to_int8({input.x + begin, columns}, tokens, end - begin, &rounded_[input.offset + group * tokens]);
    if (input.method != Method::kPanels) continue;
    for (size_t token = 0; token < round_up(tokens, width); ++token) {
      float* lane = transposed_.data() + input.offset + token / width * columns * width + token % width;
      for (size_t k = begin; k < end; ++k) lane[k * width] = token < tokens ? input.x[token * columns + k] : 0;
    }
  }
}

void Matmul::run_task(const Task& task, float* scratch) {
  const Input& input = inputs_[task.input];
  if (input.method == Method::kPanels) multiply(task, transposed_.data() + input.offset, input.tokens, scratch);
  if (input.method == Method::kIntegers)
    kernels_.multiply_int4(task.weights, &rounded_[input.offset], input.tokens, scratch, task.y);
  for (size_t token = 0; token < input.tokens; ++token) {
    if (input.method == Method::kDots) kernels_.matvec(task.weights, input.x + token * input.columns, task.y[token]);
    if (task.bias) add_scaled(1, task.bias, task.y[token], task.weights.rows);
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
    float* y = task.y[token];
    for (size_t row = 0; row < weights.rows; ++row) y[row] = lane[row * width];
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
