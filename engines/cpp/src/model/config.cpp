#include "model/config.h"

#include <cfloat>
#include <cmath>
#include <initializer_list>

#include "base/error.h"

namespace weightcast {
namespace {

// Small enough that no product of two sizes overflows.
constexpr size_t kMaxSize = size_t(1) << 30;
constexpr size_t kMaxLayers = 2048;

const std::initializer_list<std::string_view> kKnownFeatures = {"rope-scaling",
                                                                "partial-rotary",
                                                                "no-rope",
                                                                "learned-positions",
                                                                "head-size",
                                                                "qkv-bias",
                                                                "output-bias",
                                                                "qk-norm",
                                                                "attention-scale",
                                                                "sliding-window",
                                                                "attention-soft-cap",
                                                                "qkv-clip",
                                                                "ungated-mlp",
                                                                "mlp-bias",
                                                                "experts",
                                                                "unnormalized-experts",
                                                                "gelu-erf",
                                                                "gelu-tanh",
                                                                "quick-gelu",
                                                                "relu",
                                                                "relu2",
                                                                "layer-norm",
                                                                "norm-offset",
                                                                "post-norm",
                                                                "parallel-block",
                                                                "output-norms",
                                                                "no-final-norm",
                                                                "embedding-scale",
                                                                "projected-embedding",
                                                                "head-bias",
                                                                "logit-soft-cap",
                                                                "mixed-layers"};

// The position of `name` among `known`, which callers list in the order of an enum.
size_t choose(const char* what, std::string_view name, std::initializer_list<std::string_view> known) {
  for (size_t index = 0; index < known.size(); ++index)
    if (known.begin()[index] == name) return index;
  fail("unknown ", what, " '", name, "'; a newer weightcast may run this file");
}

double positive(const Json& value) {
  if (value.number() < FLT_MIN || value.number() > FLT_MAX) fail("expected a positive number, not ", value.number());
  return value.number();
}

// The checked values of one JSON object. Errors name the key.
struct Fields {
  const Json& json;

  template <class Read>
  auto get(const char* key, Read read) const {
    const Json& value = json[key];
    return about(key, [&] { return read(value); });
  }
  bool has(const char* key) const { return !json[key].is_null(); }
  bool flag(const char* key) const {
    return get(key, [](const Json& value) { return value.boolean(); });
  }
  size_t size(const char* key) const {
    return get(key, [](const Json& value) { return value.integer(1, kMaxSize); });
  }
  double real(const char* key) const { return get(key, positive); }
  size_t size_or_zero(const char* key) const { return has(key) ? size(key) : 0; }
  float real_or_zero(const char* key) const { return has(key) ? float(real(key)) : 0; }
  size_t choice(const char* key, std::initializer_list<std::string_view> known) const {
    return choose(key, json[key].string(), known);
  }
};

void read_rope_scaling(Fields fields, Rope& rope) {
  using enum Rope::Scaling;
  rope.scaling = Rope::Scaling(1 + fields.choice("kind", {"linear", "dynamic", "llama3", "yarn", "longrope"}));
  if (rope.scaling != kLongRope) rope.factor = fields.real("factor");
  if (rope.scaling != kLinear) rope.original_context = fields.size("original_context");
  if (rope.scaling == kYarn || rope.scaling == kLongRope) rope.magnitude = fields.real("magnitude");
  if (rope.scaling == kLlama3) {
    rope.low_freq_factor = fields.json["low_freq_factor"].number();
    rope.high_freq_factor = fields.json["high_freq_factor"].number();
    if (rope.high_freq_factor <= rope.low_freq_factor) fail("high_freq_factor must exceed low_freq_factor");
  } else if (rope.scaling == kYarn) {
    rope.beta_fast = fields.real("beta_fast");
    rope.beta_slow = fields.real("beta_slow");
    rope.truncate = fields.flag("truncate");
  } else if (rope.scaling == kLongRope) {
    for (const Json& factor : fields.json["short"].array()) rope.short_factors.push_back(positive(factor));
    for (const Json& factor : fields.json["long"].array()) rope.long_factors.push_back(positive(factor));
    if (rope.short_factors.size() != rope.dims / 2 || rope.long_factors.size() != rope.dims / 2)
      fail("longrope needs ", rope.dims / 2, " short and long factors");
  }
}

AttentionConfig read_attention(Fields fields) {
  AttentionConfig attention;
  attention.heads = fields.size("heads");
  attention.kv_heads = fields.size("kv_heads");
  attention.head_dim = fields.size("head_dim");
  attention.window = fields.size_or_zero("window");
  attention.qkv_bias = fields.flag("qkv_bias");
  attention.out_bias = fields.flag("out_bias");
  attention.qk_norm = fields.flag("qk_norm");
  attention.scale = fields.real_or_zero("scale");
  attention.soft_cap = fields.real_or_zero("soft_cap");
  attention.qkv_clip = fields.real_or_zero("qkv_clip");
  if (fields.has("rope")) {
    const Fields rope{fields.json["rope"]};
    attention.rope.dims = rope.size("dims");
    attention.rope.theta = rope.real("theta");
    if (rope.has("scaling")) read_rope_scaling({rope.json["scaling"]}, attention.rope);
  }
  return attention;
}

MlpConfig read_mlp(Fields fields) {
  MlpConfig mlp;
  mlp.width = fields.size("width");
  mlp.activation =
      Activation(fields.choice("activation", {"silu", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2"}));
  mlp.gated = fields.flag("gated");
  mlp.bias = fields.flag("bias");
  if (fields.has("experts")) {
    const Fields experts{fields.json["experts"]};
    mlp.experts = experts.size("count");
    mlp.active_experts = experts.size("active");
    mlp.renormalize = experts.flag("renormalize");
  }
  return mlp;
}

Config read_ext_config(Fields fields) {
  const Fields embedding{fields.json["embedding"]}, norm{fields.json["norm"]};
  Config config;
  config.dim = fields.size("hidden_size");
  config.context = fields.size("context");
  config.vocab_size = embedding.size("vocab_size");
  config.projected_from = embedding.size_or_zero("projected_from");
  config.tied = embedding.flag("tied");
  config.learned_positions = embedding.flag("learned_positions");
  config.head_bias = embedding.flag("head_bias");
  config.embedding_scale = float(embedding.real("scale"));
  config.logit_soft_cap = embedding.real_or_zero("logit_soft_cap");
  config.norm = {.placement = Placement(norm.choice("placement", {"pre", "post", "parallel"})),
                 .eps = float(norm.real("eps")),
                 .centered = norm.choice("kind", {"rms", "layer"}) == 1,
                 .on_outputs = norm.flag("on_outputs"),
                 .offset = norm.flag("offset"),
                 .final = norm.flag("final")};
  for (const Json& layer : fields.json["layers"].array())
    config.layers.push_back({read_attention({layer["attention"]}), read_mlp({layer["mlp"]})});
  if (config.layers.empty()) fail("there are no layers");
  return config;
}

// Applies `read` to a metadata value, which is JSON text. Errors name the key.
template <class Read>
auto read_metadata(const Container& file, const char* key, Read read) {
  const std::string& text = file.metadata(key);
  return about(key, [&] { return read(Json::parse(text)); });
}

Config read_extended(const Container& file) {
  choose("ext_version", file.metadata("ext_version"), {"1"});
  read_metadata(file, "ext_features", [](const Json& names) {
    for (const Json& name : names.array()) choose("feature", name.string(), kKnownFeatures);
  });
  return read_metadata(file, "ext_config", [](const Json& json) { return read_ext_config({json}); });
}

Config read_upstream(const Container& file) {
  const auto size = [&](const char* key, size_t low = 1, size_t high = kMaxSize) {
    return read_metadata(file, key, [&](const Json& value) { return value.integer(low, high); });
  };
  LayerConfig layer;
  layer.attention.heads = size("n_heads");
  layer.attention.kv_heads = size("n_kv_heads");
  layer.attention.head_dim = size("head_dim");
  layer.attention.rope.dims = size("rotary_dim", 0);
  layer.attention.rope.theta = read_metadata(file, "rope_theta", positive);
  if (file.has_metadata("qkv_clip")) layer.attention.qkv_clip = float(read_metadata(file, "qkv_clip", positive));
  layer.mlp.width = size("hidden_dim");
  if (choose("act_type", file.metadata("act_type"), {"silu", "gelu"})) layer.mlp.activation = Activation::kGeluTanh;
  if (file.has_metadata("n_experts")) layer.mlp.experts = size("n_experts", 0);
  if (layer.mlp.experts) layer.mlp.active_experts = size("n_experts_active");

  Config config;
  config.dim = size("dim");
  config.context = size("max_seq_len");
  config.vocab_size = size("vocab_size");
  config.tied = !file.tensors().contains("model.output.weight");
  choose("norm_type", file.metadata("norm_type"), {"rmsnorm"});
  config.norm.eps = float(read_metadata(file, "norm_eps", positive));
  config.layers.assign(size("n_layers", 1, kMaxLayers), layer);
  return config;
}

void check_layer(const LayerConfig& layer) {
  const auto& [attention, mlp] = layer;
  if (attention.heads % attention.kv_heads)
    fail(attention.heads, " heads cannot share ", attention.kv_heads, " kv heads evenly");
  if (attention.rope.dims % 2 || attention.rope.dims > attention.head_dim)
    fail("rope cannot rotate ", attention.rope.dims, " channels of a head of ", attention.head_dim);
  if (mlp.active_experts > mlp.experts) fail(mlp.active_experts, " of ", mlp.experts, " experts are active");
}

}  // namespace

Config read_config(const Container& file) {
  std::string_view dtype = file.metadata("dtype");
  const bool extended = dtype.ends_with("+ext");
  if (extended) dtype.remove_suffix(4);
  Config config = extended ? read_extended(file) : read_upstream(file);
  config.format = Format(choose("dtype", dtype, {"fp32", "fp16", "bf16", "fp8", "int8"}));
  for (LayerConfig& layer : config.layers) {
    check_layer(layer);
    if (!layer.attention.scale) layer.attention.scale = 1 / std::sqrt(float(layer.attention.head_dim));
  }
  return config;
}

}  // namespace weightcast
