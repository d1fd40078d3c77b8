// Version 2 of the extended profile, whose config is the tree of parts itself.

#include "model/versions.h"

namespace weightcast {
namespace {

Norm read_norm(Fields& fields) {
  Norm norm;
  norm.centered = fields.choice("kind", {"rms", "layer"}) == 1;
  norm.eps = float(fields.real("eps"));
  norm.has_gain = fields.flag("gain");
  norm.offset = fields.flag("offset");
  norm.has_bias = fields.flag("bias");
  return norm;
}

Rope read_rope(Fields& fields) {
  Rope rope = read_version1_rope(fields);
  rope.still_pairs = fields.size("still_pairs", 0);
  return rope;
}

Alibi read_alibi(Fields& fields) { return {fields.real("max_bias"), fields.flag("scaled")}; }

QueryTemperature read_temperature(Fields& fields) {
  return {fields.number("strength"), fields.size("period"), fields.size("offset", 0)};
}

Op read_attention(Fields& fields) {
  Attention attention = read_version1_attention_keys(fields);
  attention.rope = fields.optional_part("rope", read_rope).value_or(Rope());
  attention.qk_norm = fields.optional_part("qk_norm", read_norm);
  attention.qk_norm_span = Attention::NormSpan(fields.choice("qk_norm_span", {"head", "each-head", "all"}));
  attention.alibi = fields.optional_part("alibi", read_alibi);
  attention.chunk = fields.size_or_zero("chunk");
  attention.temperature = fields.optional_part("temperature", read_temperature);
  attention.has_sinks = fields.flag("sinks");
  attention.gated = fields.flag("gated");
  attention.v_norm = fields.optional_part("v_norm", read_norm);
  attention.v_from_k = fields.flag("v_from_k");
  if (fields.has("kv_layer")) attention.kv_layer = fields.size("kv_layer", 0);
  return attention;
}

Op read_latent_attention(Fields& fields) {
  LatentAttention latent;
  latent.heads = fields.size("heads");
  latent.q_rank = fields.size_or_zero("q_rank");
  latent.kv_rank = fields.size("kv_rank");
  latent.plain_dim = fields.size("plain_dim");
  latent.value_dim = fields.size("value_dim");
  latent.rope = fields.part("rope", read_rope);
  latent.norm = fields.part("norm", read_norm);
  latent.bias = fields.flag("bias");
  latent.scale = fields.real_or_zero("scale");
  return latent;
}

Mlp read_mlp(Fields& fields) {
  Mlp mlp = read_version1_mlp_keys(fields);
  mlp.limit = fields.real_or_zero("limit");
  mlp.up_offset = float(fields.number("up_offset"));
  if (!mlp.gated && (mlp.limit || mlp.up_offset)) fail("an MLP without a gate has a limit or an offset");
  return mlp;
}

Router read_router(Fields& fields) {
  Router router;
  router.score = Router::Score(fields.choice("score", {"softmax", "sigmoid", "sparse-mixer"}));
  router.renormalize = fields.flag("renormalize");
  router.has_selection_bias = fields.flag("selection_bias");
  router.groups = fields.size("groups");
  router.active_groups = fields.size("active_groups");
  router.counted_in_group = 1 + fields.choice("group_score", {"best", "best-two"});
  router.scale = float(fields.real("scale"));
  router.mixer_epsilon = float(fields.number("mixer_epsilon"));
  router.bias = fields.flag("bias");
  router.norm = fields.optional_part("norm", read_norm);
  router.has_expert_scales = fields.flag("expert_scales");
  router.weighs_inputs = fields.flag("weighs_inputs");
  return router;
}

Op read_experts(Fields& fields) {
  Experts experts;
  experts.form = fields.part("expert", read_mlp);
  experts.count = fields.size("count");
  experts.active = fields.size("active");
  experts.router = fields.part("router", read_router);
  experts.shared = fields.optional_part("shared", read_mlp);
  experts.has_shared_gate = fields.flag("shared_gate");
  experts.branch_norm = fields.optional_part("branch_norm", read_norm);
  return experts;
}

Op read_layer_input_gate(Fields& fields) {
  LayerInputGate gate;
  gate.width = fields.size("width");
  gate.activation = read_activation(fields);
  return gate;
}

Op read_mamba2(Fields& fields) {
  Mamba2 mamba;
  mamba.heads = fields.size("heads");
  mamba.head_dim = fields.size("head_dim");
  mamba.state_size = fields.size("state_size");
  mamba.groups = fields.size("groups");
  mamba.conv.width = fields.size("conv_width");
  mamba.conv.has_bias = fields.flag("conv_bias");
  mamba.norm = fields.part("norm", read_norm);
  mamba.norm_groups = fields.size("norm_groups");
  mamba.bias = fields.flag("bias");
  mamba.least_step = float(fields.number("least_step"));
  mamba.most_step = fields.real_or_zero("most_step");
  return mamba;
}

Op read_delta_net(Fields& fields) {
  DeltaNet delta;
  delta.key_heads = fields.size("key_heads");
  delta.value_heads = fields.size("value_heads");
  delta.key_dim = fields.size("key_dim");
  delta.value_dim = fields.size("value_dim");
  delta.conv.width = fields.size("conv_width");
  delta.norm = fields.part("norm", read_norm);
  return delta;
}

Op read_short_conv(Fields& fields) {
  ShortConv part;
  part.conv.width = fields.size("conv_width");
  part.conv.has_bias = fields.flag("bias");
  return part;
}

Op read_op(Fields& fields) {
  constexpr Op (*kReaders[])(Fields&) = {
      read_attention, read_latent_attention, [](Fields& mlp) -> Op { return read_mlp(mlp); },
      read_experts,   read_layer_input_gate, read_mamba2,
      read_delta_net, read_short_conv};
  const Names kinds = {"attention",        "latent-attention", "mlp",       "experts",
                       "layer-input-gate", "mamba2",           "delta-net", "short-conv"};
  return kReaders[fields.choice("kind", kinds)](fields);
}

Sublayer read_sublayer(Fields& fields) {
  return {fields.part("op", read_op), fields.optional_part("before", read_norm),
          fields.optional_part("after", read_norm), fields.optional_part("on_sum", read_norm),
          float(fields.real("scale"))};
}

Layer read_layer(Fields& fields) {
  return {fields.parts("sublayers", read_sublayer), fields.flag("parallel"), fields.flag("gain")};
}

LayerInputs read_layer_inputs(Fields& fields) {
  LayerInputs inputs;
  inputs.width = fields.size("width");
  inputs.norm = fields.part("norm", read_norm);
  return inputs;
}

Embedding read_embedding(Fields& fields) {
  Embedding embedding;
  embedding.vocab_size = fields.size("vocab_size");
  embedding.scale = float(fields.real("scale"));
  embedding.projected_from = fields.size_or_zero("projected_from");
  embedding.learned_positions = fields.flag("learned_positions");
  embedding.norm = fields.optional_part("norm", read_norm);
  embedding.layer_inputs = fields.optional_part("layer_inputs", read_layer_inputs);
  return embedding;
}

LmHead read_head(Fields& fields) {
  LmHead head;
  head.tied = fields.flag("tied");
  head.bias = fields.flag("bias");
  head.scale = float(fields.real("scale"));
  head.soft_cap = fields.real_or_zero("soft_cap");
  return head;
}

Decoder read_decoder(Fields& fields) {
  Decoder decoder;
  decoder.dim = fields.size("hidden_size");
  decoder.context = fields.size("context");
  decoder.embedding = fields.part("embedding", read_embedding);
  decoder.layers = fields.parts("layers", read_layer);
  decoder.final_norm = fields.optional_part("final_norm", read_norm);
  decoder.head = fields.part("head", read_head);
  return decoder;
}

}  // namespace

Decoder read_version2(const Container& file) {
  return read_metadata(file, "ext_config", [](const Json& json) { return Fields::of(json, read_decoder); });
}

Storage version2_storage(Format format) { return {format, Format::kFp32, {}}; }

}  // namespace weightcast
