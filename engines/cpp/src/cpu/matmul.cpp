#include "cpu/matmul.h"

#include <algorithm>

#include "cpu/elementwise.h"

namespace weightcast {
namespace {

// Below this many tokens, transposing the weights costs more than it saves.
constexpr size_t kFewestBatchTokens = 6;

}  // namespace

void Matmul::run(const std::vector<Product>& products) {
  plan(products);
  size_t tokens = 0;
  for (const Input& input : inputs_) tokens = std::max(tokens, input.tokens);
  pack_inputs(tokens < kFewestBatchTokens ? 1 : pool_.size());
  const Strided<float> sums{sums_.reserve(pool_.size() * tokens * kPanelRows), tokens * kPanelRows};
  pool_.run(tasks_.size(), [&](size_t index, size_t thread) { run_task(tasks_[index], sums[thread]); });
}

// Tasks shrink as the work runs out: long ones keep the streams from memory going, and short ones let the threads
// finish together. Below kLeastWork bytes times tokens, starting another stream costs more than that gains.
void Matmul::plan(const std::vector<Product>& products) {
  constexpr size_t kRowMultiple = 32, kLeastWork = 1 << 20, kCachedBytes = 256 << 10;
  size_t rows_left = 0;
  for (const Product& product : products) rows_left += product.layer.weight.rows;
  const size_t even_share = ceil_div(rows_left, pool_.size());
  inputs_.clear();
  tasks_.clear();
  for (const auto& [layer, x, tokens, y] : products) {
    const Matrix& weights = layer.weight;
    if (!weights) continue;
    const Multiplier* multiplier = tokens < kFewestBatchTokens ? nullptr : &kernels_.panels;
    if (weights.format == Format::kInt4) multiplier = &kernels_.int4;
    const Input* last = inputs_.empty() ? nullptr : &inputs_.back();
    if (!last || last->multiplier != multiplier || last->x != x || last->tokens != tokens ||
        last->columns != weights.columns)
      inputs_.push_back({multiplier, x, tokens, weights.columns, 0});

    // In dot products several tokens read the same weights in turn, so those must fit the cache.
    const size_t most_rows =
        !multiplier && tokens > 1 ? std::max<size_t>(4, kCachedBytes / weights.row_bytes()) : SIZE_MAX;
    const size_t fewest_rows = std::min(even_share, kLeastWork / weights.row_bytes() / tokens);
    for (size_t row = 0; row < weights.rows;) {
      const size_t share = round_up(std::max(ceil_div(rows_left, 2 * pool_.size()), fewest_rows), kRowMultiple);
      const size_t count = std::min({share, most_rows, weights.rows - row});
      const float* bias = layer.bias.empty() ? nullptr : &layer.bias[row];
      tasks_.push_back({inputs_.size() - 1, weights.slice(row, count), bias, {y + row, weights.rows}});
      row += count, rows_left -= count;
    }
  }
}

// Each share is a part of the columns.
void Matmul::pack_inputs(size_t shares) {
  size_t bytes = 0;
  for (Input& input : inputs_) {
    input.offset = bytes;
    bytes += input.bytes_before(input.groups());
  }
  packed_.reserve(bytes / sizeof(float));
  pool_.run(shares, [&](size_t share, size_t) {
    for (const Input& input : inputs_) {
      for (size_t group = input.groups() * share / shares; group < input.groups() * (share + 1) / shares; ++group) {
        const size_t width = input.multiplier->group_columns, column = group * width;
        input.multiplier->pack({input.x + column, input.columns}, input.tokens, std::min(width, input.columns - column),
                               packed(input) + input.bytes_before(group));
      }
    }
  });
}

void Matmul::run_task(const Task& task, float* sums) {
  const Input& input = inputs_[task.input];
  if (input.multiplier) input.multiplier->multiply(task.weights, packed(input), input.tokens, sums, task.y);
  for (size_t token = 0; token < input.tokens; ++token) {
    if (!input.multiplier) kernels_.matvec(task.weights, input.x + token * input.columns, task.y[token]);
    if (task.bias) add_scaled(1, task.bias, task.y[token], task.weights.rows);
  }
}

}  // namespace weightcast
