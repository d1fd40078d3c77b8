"""The classes with RMSNorm and rope, each with its own defaults."""

from __future__ import annotations

import math
from dataclasses import replace

from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import Rope, YarnScaling, yarn_magnitude
from ...canonical.parts.wiring import Wiring
from ...common.errors import UnsupportedError, suggestion
from ...common.fields import Fields, boolean, count, integer, number, text
from . import graph
from .graph import Graph
from .rope import read_scaling, rotates_neighbours, with_rope

_LATENT_EPSILON = 1e-6


def _llama_attention(fields: Fields) -> Attention:
    return with_rope(fields, graph.heads(fields, bias=fields.get("attn_bias", boolean, False)))


def llama(fields: Fields) -> Graph:
    on_embedding, on_scores, on_residual = (
        fields.get(f"{what}_multiplier", number, 1.0) for what in ("embedding", "attention", "residual")
    )
    attention = graph.with_score_factor(fields, _llama_attention(fields), on_scores)
    mlp = graph.mlp_or_experts(fields)
    config = graph.decoder(fields, attention, mlp, Wiring(graph.rms_norm(fields), scale=on_residual))
    if {on_embedding, on_scores, on_residual, fields.get("output_multiplier_scale", number, 1.0)} != {1}:
        family = "granitemoe" if isinstance(mlp, Experts) else "granite"
    elif isinstance(mlp, Experts):
        family = "mixtral"
    else:
        family = "mistral" if fields.raw("architecture") in ("MistralForCausalLM", "MixtralForCausalLM") else "llama"
    return Graph(config.with_embedding(scale=on_embedding), family)


def qwen(fields: Fields) -> Graph:
    kind, kinds = fields.get("qwen_type", text), ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
    fields.get("seq_length", count)
    if kind not in kinds:
        raise UnsupportedError(f"{fields.origin}: the qwen_type {kind} cannot be read. {suggestion(kind, kinds)}")
    norm = graph.rms_norm(fields)
    attention = replace(
        with_rope(fields, graph.heads(fields)),
        qkv_bias=fields.get("attn_bias", boolean, True),
        qk_norm=norm if kind.startswith("qwen3") else None,
    )
    mlp = graph.mlp_or_experts(fields, width="moe_intermediate_size" if kind.endswith("moe") else "intermediate_size")
    if kind == "qwen2_moe" and isinstance(mlp, Experts):
        shared = replace(mlp.expert, width=fields.get("moe_shared_expert_intermediate_size", count))
        mlp = replace(mlp, shared=shared, shared_gate=True)
        fields.section("moe").raw("shared_expert_intermediate_size")  # The class overwrites it.
    fields.raw("intermediate_size")
    return Graph(graph.decoder(fields, attention, mlp, Wiring(norm)), kind)


def gemma(fields: Fields, output_norms: bool = False) -> Graph:
    mlp = graph.gated_mlp(fields, fields.get("mlp_bias", boolean, False))
    wiring = Wiring(graph.rms_norm(fields), output_norms=output_norms)
    config = graph.decoder(fields, _llama_attention(fields), mlp, wiring)
    config = config.with_embedding(scale=math.sqrt(config.hidden_size))
    mlp_norm = "pre_feedforward_layernorm" if output_norms else "post_layernorm"
    return Graph(config, "gemma", embedding_axes=(0, 1), mlp_norm=mlp_norm)


def gemma2(fields: Fields, has_attention_cap: bool = True) -> Graph:
    plain = gemma(fields, output_norms=True)
    scale = fields.get("query_pre_attn_scalar", count) ** -0.5
    cap = fields.get("attn_logit_softcapping", number, None) if has_attention_cap else None
    config = plain.config.map_attention(lambda attention: replace(attention, scale=scale, soft_cap=cap or None))
    config = config.with_head(soft_cap=fields.get("final_logit_softcapping", number, None) or None)
    return replace(plain, config=config, family="gemma2")


def gemma3(fields: Fields) -> Graph:
    """Rope scaling reaches only the layers without a window."""
    plain = gemma2(fields, has_attention_cap=False)
    config = plain.config.map_attention(lambda attention: replace(attention, qk_norm=graph.rms_norm(fields)))
    full, period = config.layers[0], fields.get("_sliding_window_pattern", count)
    rope = Rope(fields.get("rope_local_base_freq", number), full.attention.head_dim)
    window = fields.get("sliding_window", count, None)
    local = full.map(Attention, lambda attention: replace(attention, rope=rope, window=window))
    layers = tuple(local if (index + 1) % period else full for index in range(len(config.layers)))
    return replace(plain, config=replace(config, layers=layers), family="gemma3_text")


def phi3(fields: Fields) -> Graph:
    attention = with_rope(fields, graph.heads(fields, own_size=False), fields.get("rotary_pct", number), "longrope")
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, False), Wiring(graph.rms_norm(fields)))
    return Graph(config, "phi3", has_pipeline=False)


def glm(fields: Fields) -> Graph:
    version = fields.get("chatglm_version", text, "chatglm3")
    if version not in ("glm4", "chatglm3", "chatglm2"):
        raise UnsupportedError(f"{fields.origin}: the chatglm_version {version} is no causal decoder. It is not read.")
    bias = fields.get("add_bias_linear", boolean, False)
    attention = graph.heads(fields, own_size=False, bias=bias)
    attention = replace(attention, qkv_bias=fields.get("add_qkv_bias", boolean, True))
    attention = with_rope(
        fields, attention, fields.get("rotary_pct", number, 0.5), kinds=("rope_gptj", "rope_gpt_neox")
    )
    norm = graph.rms_norm(fields) if fields.get("rmsnorm", boolean, True) else graph.layer_norm(fields)
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, bias), Wiring(norm))
    return Graph(config, "glm", has_pipeline=False, rotates_neighbours=rotates_neighbours(fields))


def deepseek_v2(fields: Fields) -> Graph:
    """The first layer alone is dense. The latents' norms are read with the epsilon that every such model has."""
    for key in ("num_key_value_heads", "head_size", "position_embedding_type", "topk_method", "scoring_func"):
        fields.raw(key)
    graph.ignoring(fields, "first_k_dense_replace", fields.get("first_k_dense_replace", integer, 1), 1)
    graph.ignoring(fields, "moe_layer_freq", fields.get("moe_layer_freq", integer, 1), 1)
    plain_dim = fields.get("qk_nope_head_dim", count)
    graph.ignoring(fields, "v_head_dim in kv_b_proj", fields.get("v_head_dim", count), plain_dim)
    yarn = read_scaling(fields)
    if not isinstance(yarn, YarnScaling):
        raise UnsupportedError(f"{fields.origin}: DeepSeek V2's class needs a rotary_scaling of the type yarn.")
    dims = fields.get("qk_rope_head_dim", count)
    on_all = yarn_magnitude(yarn.factor, fields.section("rotary_scaling").get("mscale_all_dim", number))
    attention = LatentAttention(
        fields.get("num_attention_heads", count),
        fields.get("kv_lora_rank", count),
        plain_dim,
        plain_dim,
        Rope(fields.get("rotary_base", number, 10000.0), dims, None if yarn.factor == 1 else yarn),
        Norm(eps=_LATENT_EPSILON),
        fields.get("q_lora_rank", count, None),
        scale=None if on_all == 1 else (plain_dim + dims) ** -0.5 * on_all**2,
    )
    wiring, experts = Wiring(graph.rms_norm(fields)), graph.experts(fields, "moe_inter_size")
    if width := fields.section("moe").get("shared_expert_intermediate_size", integer, 0):
        experts = replace(experts, shared=replace(experts.expert, width=width))
    config = graph.decoder(fields, attention, experts, wiring)
    layers = (wiring.layer(attention, graph.plain_mlp(fields, False)), *config.layers[1:])
    return Graph(replace(config, layers=layers), "deepseek_v2", keeps_gate_apart=True, rotates_neighbours=True)
