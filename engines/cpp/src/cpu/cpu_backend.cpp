#include "cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cpu/elementwise.h"
#include "cpu/ops/op.h"

namespace weightcast {
namespace {

constexpr size_t kMaxThreads = 1024;

// The forward pass: the two ends of the model, and the residual stream between its ops.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Decoder& decoder, size_t threads, const Kernels& kernels)
      : decoder_(decoder), dim_(decoder.dim), space_(kernels, threads) {
    for (size_t layer = 0; layer < decoder.layers.size(); ++layer) {
      ops_.emplace_back();
      for (const Sublayer& sublayer : decoder.layers[layer].sublayers)
        ops_.back().push_back(std::visit([&](const auto& part) { return make_op(part, space_, layer); }, sublayer.op));
    }
    for (const Ops& ops : ops_) {
      for (const auto& op : ops) {
        state_bytes_ += op->state_bytes();
        if (op->mixes_tokens()) last_mixer_ = op.get();
      }
    }
  }

  size_t max_batch() const override { return kMaxBatch; }

  bool can_rewind() const override {
    const auto holds_all = [](const auto& entry) { return entry.second.holds_all(); };
    return !state_bytes_ && std::all_of(space_.caches.begin(), space_.caches.end(), holds_all);
  }

  size_t cache_bytes() const override {
    size_t bytes = state_bytes_;
    for (const auto& [layer, cache] : space_.caches) bytes += cache.bytes();
    return bytes;
  }

  std::span<const float> forward(const Batch& batch) override {
    Scratch scratch(space_);
    Stream stream{
        {batch.position, batch.ids.size(), batch.sequence_length, {}}, embed(batch, scratch), batch.logit_rows};
    if (decoder_.embedding.layer_inputs) stream.step.layer_inputs = embed_for_layers(batch.ids, stream.x, scratch);
    for (size_t layer = 0; layer < ops_.size() && stream.step.tokens; ++layer)
      run_layer(decoder_.layers[layer], ops_[layer], stream);
    stream.narrow();
    return batch.logit_rows ? logits(stream.x, batch.logit_rows) : std::span<const float>();
  }

 private:
  using Ops = std::vector<std::unique_ptr<CpuOp>>;

  struct Stream {
    Step step;
    Strided<float> x;
    size_t wanted;  // how many of the last tokens need logits

    // Drops the other tokens, which is right once no op is left that mixes tokens.
    void narrow() {
      const size_t dropped = step.tokens - wanted;
      x.data = x[dropped];
      step.layer_inputs.data = step.layer_inputs[dropped];
      step.position += dropped;
      step.tokens = wanted;
    }
  };

  Strided<float> look_up(const Matrix& table, std::span<const int> ids, float scale, Scratch& scratch) {
    const auto rows = scratch.rows(ids.size(), table.columns);
    space_.for_each(ids.size(), [&](size_t token) {
      space_.kernels.widen(table, size_t(ids[token]), 0, table.columns, rows[token]);
      scale_by(scale, rows[token], table.columns);
    });
    return rows;
  }

  // Gives x itself if the layer is empty.
  Strided<float> project(const Linear& layer, Strided<float> x, size_t tokens, Scratch& scratch) {
    if (!layer.weight) return x;
    const auto projected = scratch.results(layer, tokens);
    space_.matmul.run({{layer, x.data, tokens, projected.data}});
    return projected;
  }

  Strided<float> embed(const Batch& batch, Scratch& scratch) {
    const Embedding& embedding = decoder_.embedding;
    const size_t tokens = batch.ids.size();
    const auto rows = look_up(embedding.table, batch.ids, embedding.scale, scratch);
    const auto x = project(embedding.project_in, rows, tokens, scratch);
    float* position = scratch.rows(1, dim_).data;
    for (size_t token = 0; token < tokens; ++token) {
      if (embedding.learned_positions) {
        space_.kernels.widen(embedding.positions, batch.position + token, 0, dim_, position);
        add_scaled(1, position, x[token], dim_);
      }
      normalize_each(embedding.norm, x[token], dim_);
    }
    return x;
  }

  Strided<const float> embed_for_layers(std::span<const int> ids, Strided<float> x, Scratch& scratch) {
    const LayerInputs& inputs = *decoder_.embedding.layer_inputs;
    const auto looked_up = look_up(inputs.table, ids, std::sqrt(float(inputs.width)), scratch);
    const auto projected = project(inputs.projection, x, ids.size(), scratch);
    space_.for_each(ids.size(), [&](size_t token) {
      scale_by(1 / std::sqrt(float(dim_)), projected[token], projected.stride);
      for (float* row = projected[token]; row < projected[token + 1]; row += inputs.width)
        normalize(inputs.norm, row, row);
      add_scaled(1, looked_up[token], projected[token], projected.stride);
      scale_by(std::sqrt(0.5f), projected[token], projected.stride);
    });
    return {projected.data, projected.stride};
  }

  void run_layer(const Layer& layer, const Ops& ops, Stream& stream) {
    const size_t& tokens = stream.step.tokens;
    Scratch scratch(space_);
    const auto normed = scratch.rows(tokens, dim_), result = scratch.rows(tokens, dim_);
    const auto layer_input = scratch.rows(layer.parallel ? tokens : 0, dim_);
    if (layer.parallel) std::copy_n(stream.x.data, tokens * dim_, layer_input.data);

    const float* input = layer_input.data;
    for (size_t index = 0; index < ops.size() && tokens; ++index) {
      const Sublayer& sublayer = layer.sublayers[index];
      const Strided<float> source = layer.parallel ? layer_input : stream.x;
      if (sublayer.before)
        space_.for_each(tokens, [&](size_t token) { normalize(*sublayer.before, source[token], normed[token]); });
      input = sublayer.before ? normed.data : layer.parallel ? input : source.data;
      ops[index]->run(stream.step, input, result.data);
      space_.for_each(tokens, [&](size_t token) {
        normalize_each(sublayer.after, result[token], dim_);
        add_scaled(sublayer.scale, result[token], stream.x[token], dim_);
        normalize_each(sublayer.on_sum, stream.x[token], dim_);
      });
      if (ops[index].get() == last_mixer_ && !layer.parallel) stream.narrow();
    }
    scale_by(layer.gain, stream.x.data, tokens * dim_);
  }

  std::span<const float> logits(Strided<float> x, size_t rows) {
    const LmHead& head = decoder_.head;
    Scratch scratch(space_);
    space_.for_each(rows, [&](size_t row) { normalize_each(decoder_.final_norm, x[row], dim_); });
    const size_t width = decoder_.embedding.vocab_size;
    const Strided<float> out{logits_.reserve(rows * width), width};
    space_.matmul.run({{head.logits, project(head.project_out, x, rows, scratch).data, rows, out.data}});
    space_.for_each(rows, [&](size_t row) {
      scale_by(head.scale, out[row], width);
      soft_cap(out[row], width, head.soft_cap);
    });
    return {out.data, rows * width};
  }

  const Decoder& decoder_;
  const size_t dim_;
  Workspace space_;
  std::vector<Ops> ops_;  // for each layer
  const CpuOp* last_mixer_ = nullptr;
  size_t state_bytes_ = 0;
  Buffer logits_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const Decoder& decoder, size_t threads, std::string_view kernels) {
  if (threads > kMaxThreads) fail("at most ", kMaxThreads, " threads can be used, not ", threads);
  return std::make_unique<CpuBackend>(decoder, threads ? threads : available_threads(), choose_kernels(kernels));
}

}  // namespace weightcast
