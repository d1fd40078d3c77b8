// The upstream profile, and version 1 of the extended one. Users hold such files, so all that this takes must stay.

#include "model/versions.h"

namespace weightcast {
namespace {

constexpr size_t kMaxLayers = 2048;

// clang-format off
const Names kVersion1Features = {
    "rope-scaling", "partial-rotary", "no-rope", "learned-positions", "head-size", "qkv-bias", "output-bias", "qk-norm",
    "attention-scale", "sliding-window", "attention-soft-cap", "qkv-clip", "ungated-mlp", "mlp-bias", "experts",
    "unnormalized-experts", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2", "layer-norm", "norm-offset",
    "post-norm", "parallel-block", "output-norms", "no-final-norm", "embedding-scale", "projected-embedding",
    "head-bias", "logit-soft-cap", "mixed-layers"};
// clang-format on

// One kind of norm, in the same places of every layer.
struct Wiring {
  enum class Placement { kPre, kPost, kParallel };

  Norm norm;
  Placement placement = Placement::kPre;
  bool on_outputs = false, final = true;

  Layer layer(const Attention& attention, const Op& mlp) const {
    using enum Placement;
    const auto norm_if = [&](bool present) { return present ? OptionalNorm(norm) : std::nullopt; };
    const OptionalNorm after = norm_if(on_outputs), on_sum = norm_if(placement == kPost);
    return {{{attention, norm_if(placement != kPost), after, on_sum}, {mlp, norm_if(placement == kPre), after, on_sum}},
            placement == kParallel};
  }
};

Wiring read_wiring(Fields& fields) {
  Wiring wiring;
  wiring.norm.centered = wiring.norm.has_bias = fields.choice("kind", {"rms", "layer"}) == 1;
  wiring.norm.eps = float(fields.real("eps"));
  wiring.norm.offset = fields.flag("offset");
  wiring.placement = Wiring::Placement(fields.choice("placement", {"pre", "post", "parallel"}));
  wiring.on_outputs = fields.flag("on_outputs");
  wiring.final = fields.flag("final");
  return wiring;
}

Rope read_rope_scaling(Fields& fields) {
  using enum Rope::Scaling;
  Rope rope;
  rope.scaling = Rope::Scaling(1 + fields.choice("kind", {"linear", "dynamic", "llama3", "yarn", "longrope"}));
  if (rope.scaling != kLongRope) rope.factor = fields.real("factor");
  if (rope.scaling != kLinear) rope.original_context = fields.size("original_context");
  if (rope.scaling == kYarn || rope.scaling == kLongRope) rope.magnitude = fields.real("magnitude");
  if (rope.scaling == kLlama3) {
    rope.low_freq_factor = fields.number("low_freq_factor");
    rope.high_freq_factor = fields.number("high_freq_factor");
  } else if (rope.scaling == kYarn) {
    rope.beta_fast = fields.real("beta_fast");
    rope.beta_slow = fields.real("beta_slow");
    rope.truncate = fields.flag("truncate");
  } else if (rope.scaling == kLongRope) {
    rope.short_factors = fields.reals("short");
    rope.long_factors = fields.reals("long");
  }
  return rope;
}

Experts experts_of(const Mlp& form, size_t count, size_t active, bool renormalize) {
  Experts experts;
  experts.form = form;
  experts.count = count;
  experts.active = active;
  experts.router.renormalize = renormalize;
  return experts;
}

Op read_mlp_or_experts(Fields& fields) {
  const Mlp mlp = read_version1_mlp_keys(fields);
  if (!fields.has("experts")) return mlp;
  return fields.part("experts", [&](Fields& experts) {
    return experts_of(mlp, experts.size("count"), experts.size("active"), experts.flag("renormalize"));
  });
}

Layer read_wired_layer(Fields& layer, const Wiring& wiring) {
  const auto read_attention = [&](Fields& fields) {
    Attention attention = read_version1_attention_keys(fields);
    attention.rope = fields.optional_part("rope", read_version1_rope).value_or(Rope());
    attention.rope.interleaved = true;
    if (fields.flag("qk_norm")) attention.qk_norm = wiring.norm;
    return attention;
  };
  return wiring.layer(layer.part("attention", read_attention), layer.part("mlp", read_mlp_or_experts));
}

// A decoder with only its embedding and its head.
Decoder read_ends(Fields& fields) {
  Decoder decoder;
  decoder.embedding.vocab_size = fields.size("vocab_size");
  decoder.embedding.projected_from = fields.size_or_zero("projected_from");
  decoder.embedding.learned_positions = fields.flag("learned_positions");
  decoder.embedding.scale = float(fields.real("scale"));
  decoder.head.tied = fields.flag("tied");
  decoder.head.bias = fields.flag("head_bias");
  decoder.head.soft_cap = fields.real_or_zero("logit_soft_cap");
  return decoder;
}

Decoder read_wired_decoder(Fields& fields) {
  Decoder decoder = fields.part("embedding", read_ends);
  const Wiring wiring = fields.part("norm", read_wiring);
  decoder.dim = fields.size("hidden_size");
  decoder.context = fields.size("context");
  decoder.layers = fields.parts("layers", [&](Fields& layer) { return read_wired_layer(layer, wiring); });
  if (wiring.final) decoder.final_norm = wiring.norm;
  return decoder;
}

}  // namespace

Activation read_activation(Fields& fields) {
  return Activation(fields.choice("activation", {"silu", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2"}));
}

Rope read_version1_rope(Fields& fields) {
  Rope rope = fields.optional_part("scaling", read_rope_scaling).value_or(Rope());
  rope.dims = fields.size("dims");
  rope.theta = fields.real("theta");
  return rope;
}

Attention read_version1_attention_keys(Fields& fields) {
  Attention attention;
  attention.heads = fields.size("heads");
  attention.kv_heads = fields.size("kv_heads");
  attention.head_dim = fields.size("head_dim");
  attention.window = fields.size_or_zero("window");
  attention.qkv_bias = fields.flag("qkv_bias");
  attention.out_bias = fields.flag("out_bias");
  attention.scale = fields.real_or_zero("scale");
  attention.soft_cap = fields.real_or_zero("soft_cap");
  attention.qkv_clip = fields.real_or_zero("qkv_clip");
  return attention;
}

Mlp read_version1_mlp_keys(Fields& fields) {
  Mlp mlp;
  mlp.width = fields.size("width");
  mlp.activation = read_activation(fields);
  mlp.gated = fields.flag("gated");
  mlp.bias = fields.flag("bias");
  return mlp;
}

Decoder read_version1(const Container& file) {
  read_metadata(file, "ext_features", [](const Json& names) {
    for (const Json& name : names.array()) choose("feature", name.string(), kVersion1Features);
  });
  return read_metadata(file, "ext_config", [](const Json& json) { return Fields::of(json, read_wired_decoder); });
}

Decoder read_upstream(const Container& file) {
  const auto size = [&](const char* key, size_t low = 1, size_t high = kMaxSize) {
    return read_metadata(file, key, [&](const Json& value) { return value.integer(low, high); });
  };
  Attention attention;
  attention.heads = size("n_heads");
  attention.kv_heads = size("n_kv_heads");
  attention.head_dim = size("head_dim");
  attention.rope.dims = size("rotary_dim", 0);
  attention.rope.theta = read_metadata(file, "rope_theta", positive);
  attention.rope.interleaved = true;
  if (file.has_metadata("qkv_clip")) attention.qkv_clip = float(read_metadata(file, "qkv_clip", positive));

  Mlp mlp;
  mlp.width = size("hidden_dim");
  if (choose("act_type", file.metadata("act_type"), {"silu", "gelu"})) mlp.activation = Activation::kGeluTanh;
  const size_t experts = file.has_metadata("n_experts") ? size("n_experts", 0) : 0;
  const Op feed_forward = experts ? Op(experts_of(mlp, experts, size("n_experts_active"), true)) : Op(mlp);

  Wiring wiring;
  choose("norm_type", file.metadata("norm_type"), {"rmsnorm"});
  wiring.norm.eps = float(read_metadata(file, "norm_eps", positive));

  Decoder decoder;
  decoder.dim = size("dim");
  decoder.context = size("max_seq_len");
  decoder.embedding.vocab_size = size("vocab_size");
  decoder.layers.assign(size("n_layers", 1, kMaxLayers), wiring.layer(attention, feed_forward));
  decoder.final_norm = wiring.norm;
  decoder.head.tied = !file.tensors().contains("model.output.weight");
  return decoder;
}

Storage version1_storage(Format format) {
  return {format,
          format == Format::kInt8 ? Format::kFp32 : format,
          {{"final_norm", "norm"},
           {"head", "output"},
           {"attn_norm", "attn.norm"},
           {"attn_out_norm", "attn.out_norm"},
           {"attn.q", "attn.wq"},
           {"attn.k", "attn.wk"},
           {"attn.v", "attn.wv"},
           {"attn.o", "attn.wo"},
           {"mlp_norm", "mlp.norm"},
           {"mlp_out_norm", "mlp.out_norm"},
           {"mlp.gate", "mlp.w1"},
           {"mlp.down", "mlp.w2"},
           {"mlp.up", "mlp.w3"},
           {"mlp.router", "moegate"},
           {"mlp.experts.gate", "mlp.w1"},
           {"mlp.experts.down", "mlp.w2"},
           {"mlp.experts.up", "mlp.w3"}}};
}

}  // namespace weightcast
