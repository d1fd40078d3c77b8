"""The classes with LayerNorm, each with its own defaults."""

from __future__ import annotations

import math
from dataclasses import replace

from ...canonical.parts.positions import Alibi
from ...canonical.parts.rope import Rope
from ...canonical.parts.wiring import Placement, Wiring
from ...common.errors import UnsupportedError
from ...common.fields import Fields, boolean, count, number, text
from . import graph
from .graph import Graph
from .rope import position_type, rotates_neighbours, with_rope

_GPT_VARIANTS = {"gpt2", "santacoder", "starcoder", "starcoder2", "persimmon", "fuyu", "nemotron"}


def gpt(fields: Fields) -> Graph:
    if (variant := fields.get("gpt_variant", text, "gpt2")) not in _GPT_VARIANTS:
        raise UnsupportedError(f"{fields.origin}: the gpt_variant {variant} cannot be read. Use the original model.")
    bias, norm = fields.get("bias", boolean, True), graph.layer_norm(fields)
    attention = graph.heads(fields, bias=bias)
    attention = graph.with_score_factor(fields, attention, 1 / (fields.get("q_scaling", number, 1.0) or math.nan))
    attention = replace(attention, qk_norm=norm if fields.get("qk_layernorm", boolean, False) else None)
    learned = position_type(fields, "learned_absolute", "rope_gpt_neox") == "learned_absolute"
    if not learned:
        attention = with_rope(fields, attention, fields.get("rotary_pct", number, 1.0))
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, bias), Wiring(norm), learned)
    config = config.with_embedding(scale=fields.get("embedding_scale", number, 1.0))
    return Graph(config, "gpt2" if learned else "gpt_neox", keeps_gate_apart=True)


def opt(fields: Fields) -> Graph:
    position_type(fields, "learned_absolute")
    is_pre_norm = fields.get("do_layer_norm_before", boolean, False)
    wiring = Wiring(graph.fixed_layer_norm(fields), "pre" if is_pre_norm else "post")
    attention = graph.heads(fields, own_kv_heads=False, own_size=False, bias=True)
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, True), wiring, learned_positions=True)
    return Graph(config, "opt", has_pipeline=False)


def phi(fields: Fields) -> Graph:
    attention = graph.heads(fields, own_kv_heads=False, own_size=False, bias=True)
    attention = with_rope(fields, attention, fields.get("rotary_pct", number), "none")
    wiring = Wiring(graph.fixed_layer_norm(fields), "parallel")
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, True), wiring)
    return Graph(config.with_head(bias=True), "phi", has_pipeline=False)


def phimoe(fields: Fields) -> Graph:
    attention = graph.heads(fields, own_size=False, bias=True)
    attention = with_rope(fields, attention, fields.get("rotary_pct", number), "longrope")
    fields.raw("attention_bias")
    config = graph.decoder(fields, attention, graph.experts(fields), Wiring(graph.layer_norm(fields)))
    return Graph(config.with_head(bias=True), "phimoe", has_pipeline=False)


def gptj(fields: Fields) -> Graph:
    position_type(fields, "rope_gptj")
    graph.ignoring(fields, "rotary_base in its layers", fields.get("rotary_base", number, 10000), 10000)
    attention = graph.heads(fields, own_kv_heads=False, own_size=False)
    attention = replace(attention, rope=Rope(10000.0, fields.get("rotary_dim", count, 64)))
    wiring = Wiring(graph.partly_fixed_layer_norm(fields), "parallel")
    config = graph.decoder(fields, attention, graph.fourfold_mlp(fields, True), wiring).with_head(bias=True)
    return Graph(config, "gptj", has_pipeline=False, rotates_neighbours=True, output_biases="first")


def gpt_neox(fields: Fields) -> Graph:
    base = fields.get("rotary_base", number, 10000.0)
    graph.ignoring(fields, "rotary_emb_base in its table of angles", fields.get("rotary_emb_base", number), base)
    attention = graph.heads(fields, own_kv_heads=False, own_size=False, bias=True)
    attention = with_rope(fields, attention, fields.get("rotary_pct", number), "none")
    wiring = Wiring(graph.fixed_layer_norm(fields), "parallel-own-norms")
    config = graph.decoder(fields, attention, graph.fourfold_mlp(fields, True), wiring)
    return Graph(config, "gpt_neox", has_pipeline=False, mlp_norm="post_attention_layernorm")


def falcon(fields: Fields) -> Graph:
    bias = fields.get("bias", boolean, False)
    attention = graph.heads(fields, own_size=False, bias=bias)
    if position_type(fields, "rope_gpt_neox", "alibi_with_scale") == "alibi_with_scale":
        attention = replace(attention, alibi=Alibi(scaled=True))
    else:
        attention = with_rope(fields, attention, scalings="none")
    is_new = fields.get("new_decoder_architecture", boolean, False)
    is_parallel = fields.get("parallel_attention", boolean, False)
    has_two_norms = fields.get("num_ln_in_parallel_attn", count, 2) == 2 and is_new
    placement: Placement = "parallel-own-norms" if has_two_norms else "parallel" if is_new or is_parallel else "pre"
    wiring = Wiring(graph.partly_fixed_layer_norm(fields), placement)
    config = graph.decoder(fields, attention, graph.plain_mlp(fields, bias), wiring)
    if placement == "pre":
        return Graph(config, "falcon")
    return Graph(config, "falcon", mlp_norm="mlp_layernorm", output_biases="summed")


def bloom(fields: Fields) -> Graph:
    position_type(fields, "alibi")
    norm, mlp = graph.fixed_layer_norm(fields), graph.plain_mlp(fields, True)
    graph.ignoring(fields, "hidden_act", (mlp.activation, mlp.gated), ("gelu-tanh", False))
    attention = replace(graph.heads(fields, own_size=False, bias=True), alibi=Alibi())
    config = graph.decoder(fields, attention, mlp, Wiring(norm))
    return Graph(config.with_embedding(norm=norm), "bloom", has_pipeline=False)


def mpt(fields: Fields) -> Graph:
    position_type(fields, "alibi")
    bias = fields.get("bias", boolean, False)
    attention = replace(
        graph.heads(fields, own_size=False, bias=bias),
        alibi=Alibi(fields.get("alibi_bias_max", number, 8.0)),
        qkv_clip=fields.get("clip_qkv", number, None),
    )
    wiring = Wiring(graph.partly_fixed_layer_norm(fields, bias=False))
    config = graph.decoder(fields, attention, graph.fourfold_mlp(fields, bias), wiring)
    return Graph(config.with_head(bias=bias), "mpt", has_pipeline=False)


def cohere(fields: Fields) -> Graph:
    norm = graph.layer_norm(fields, bias=False)
    attention = graph.heads(fields, bias=fields.get("attn_bias", boolean, False))
    attention = with_rope(fields, attention, scalings="none", kinds=("rope_gptj",))
    if fields.get("qk_layernorm", boolean, False):
        attention = replace(attention, qk_norm=norm, qk_norm_span="each-head")
    config = graph.decoder(fields, attention, graph.gated_mlp(fields), Wiring(norm, "parallel"))
    return Graph(config.with_head(scale=0.0625), "cohere", embedding_axes=(0,), rotates_neighbours=True)


def dbrx(fields: Fields) -> Graph:
    bias, mlp = fields.get("bias", boolean, False), graph.mlp_or_experts(fields, "bias")
    attention = graph.heads(fields, own_size=False, bias=bias)
    attention = with_rope(fields, attention, kinds=("rope_gptj", "rope_gpt_neox"), base=500000.0)
    attention = replace(attention, qkv_clip=fields.get("clip_qkv", number, None))
    config = graph.decoder(fields, attention, mlp, Wiring(graph.layer_norm(fields, bias=False)))
    family = "dbrx" if config.layers[0].experts else "olmo"
    return Graph(config.with_head(bias=bias), family, rotates_neighbours=rotates_neighbours(fields))
