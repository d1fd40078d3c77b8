#include "model/decoder.h"

#include <algorithm>

#include "base/error.h"

namespace weightcast {
namespace {

using enum Binder::Precision;

void bind_embedding(Decoder& decoder, Binder& binder) {
  Embedding& embedding = decoder.embedding;
  const size_t dim = decoder.dim, width = embedding.projected_from ? embedding.projected_from : dim;
  embedding.table = binder.linear("embed", embedding.vocab_size, width, false, kFine).weight;
  if (embedding.projected_from) embedding.project_in = binder.linear("project_in", dim, width);
  if (embedding.learned_positions)
    embedding.positions = binder.linear("positions", decoder.context, dim, false, kExact).weight;
  embedding.norm = bound(embedding.norm, binder, "embed_norm", dim);
  if (auto& inputs = embedding.layer_inputs) {
    const size_t all_layers = decoder.layers.size() * inputs->width;
    inputs->table = binder.linear("layer_inputs.table", embedding.vocab_size, all_layers, false, kFine).weight;
    inputs->projection = binder.linear("layer_inputs.projection", all_layers, dim);
    inputs->norm = inputs->norm.bound(binder, "layer_inputs.norm", inputs->width);
  }
}

void bind_head(Decoder& decoder, Binder& binder) {
  LmHead& head = decoder.head;
  const Matrix& table = decoder.embedding.table;
  decoder.final_norm = bound(decoder.final_norm, binder, "final_norm", decoder.dim);
  if (decoder.embedding.projected_from) head.project_out = binder.linear("project_out", table.columns, decoder.dim);
  head.logits.weight = head.tied ? table : binder.linear("head", table.rows, table.columns, false, kFine).weight;
  if (head.bias) head.logits.bias = binder.floats("head", "bias", {table.rows});
}

void bind_layer(Layer& layer, Binder& binder, size_t dim) {
  if (layer.sublayers.empty()) fail("a layer has no sublayers");
  for (Sublayer& sublayer : layer.sublayers) {
    if (layer.parallel && sublayer.on_sum) fail("a parallel layer has a norm on the sum");
    const std::string name = std::visit([](const auto& op) { return +op.kName; }, sublayer.op);
    sublayer.before = bound(sublayer.before, binder, name + "_norm", dim);
    std::visit([&](auto& op) { op.bind(binder, dim); }, sublayer.op);
    sublayer.after = bound(sublayer.after, binder, name + "_out_norm", dim);
    sublayer.on_sum = bound(sublayer.on_sum, binder, name + "_norm", dim);
  }
  if (layer.has_gain) layer.gain = binder.floats("gain", "weight", {1}).front();
}

// Some ops read what another part has made.
void check_links(const Decoder& decoder) {
  std::map<size_t, std::pair<size_t, size_t>> caches;
  for (size_t index = 0; index < decoder.layers.size(); ++index) {
    for (const Sublayer& sublayer : decoder.layers[index].sublayers) {
      if (const auto* attention = std::get_if<Attention>(&sublayer.op)) {
        const std::pair shape(attention->kv_heads, attention->head_dim);
        if (!attention->kv_layer) caches[index] = shape;
        if (attention->kv_layer && caches[*attention->kv_layer] != shape)
          fail("layer ", index, " reads keys and values that layer ", *attention->kv_layer, " does not have");
      }
      const auto& inputs = decoder.embedding.layer_inputs;
      if (const auto* gate = std::get_if<LayerInputGate>(&sublayer.op);
          gate && (!inputs || gate->width != inputs->width))
        fail("layer ", index, " takes in a per-layer embedding that the model does not have");
    }
  }
}

}  // namespace

void Decoder::bind(Binder& binder) {
  if (layers.empty()) fail("there are no layers");
  bind_embedding(*this, binder);
  const auto note_rope = [&](const auto& op) {
    if constexpr (requires { op.rope; })
      if (std::find(ropes.begin(), ropes.end(), op.rope) == ropes.end()) ropes.push_back(op.rope);
  };
  for (size_t index = 0; index < layers.size(); ++index) {
    binder.enter(index);
    bind_layer(layers[index], binder, dim);
    for (const Sublayer& sublayer : layers[index].sublayers) std::visit(note_rope, sublayer.op);
  }
  binder.enter(std::nullopt);
  bind_head(*this, binder);
  check_links(*this);
  binder.refuse_unclaimed();
}

}  // namespace weightcast
