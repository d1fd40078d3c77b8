"""Reads version 2 of the extended profile's config. Users hold such files, so all that it takes must stay."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.parts import rope
from ...canonical.parts.attention import Attention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer, Sublayer
from ...canonical.parts.layer_inputs import LayerInputGate, LayerInputs
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.positions import Alibi, QueryTemperature
from ...canonical.parts.short_conv import ShortConv
from ...common.fields import boolean, count, integer, number
from .schema import Built, Choice, Nullable, OneOf, parse
from .version1 import ACTIVATION, SCALING

_NORM = Built(Norm, kind=Choice(("rms", "layer")), eps=number, gain=boolean, offset=boolean, bias=boolean)
_ROPE = Built(rope.Rope, theta=number, dims=count, scaling=Nullable(SCALING), still_pairs=integer)
_ATTENTION = Built(
    Attention,
    heads=count,
    kv_heads=count,
    head_dim=count,
    rope=Nullable(_ROPE),
    qkv_bias=boolean,
    out_bias=boolean,
    qk_norm=Nullable(_NORM),
    qk_norm_span=Choice(("head", "each-head", "all")),
    scale=Nullable(number),
    window=Nullable(count),
    soft_cap=Nullable(number),
    qkv_clip=Nullable(number),
    alibi=Nullable(Built(Alibi, max_bias=number, scaled=boolean)),
    chunk=Nullable(count),
    temperature=Nullable(Built(QueryTemperature, strength=number, period=count, offset=integer)),
    sinks=boolean,
    gated=boolean,
    v_norm=Nullable(_NORM),
    v_from_k=boolean,
    kv_layer=Nullable(integer),
)
_LATENT_ATTENTION = Built(
    LatentAttention,
    heads=count,
    q_rank=Nullable(count),
    kv_rank=count,
    plain_dim=count,
    value_dim=count,
    rope=_ROPE,
    norm=_NORM,
    bias=boolean,
    scale=Nullable(number),
)
_MLP = Built(
    Mlp, width=count, activation=ACTIVATION, gated=boolean, bias=boolean, limit=Nullable(number), up_offset=number
)
_ROUTER = Built(
    Router,
    score=Choice(("softmax", "sigmoid", "sparse-mixer")),
    renormalize=boolean,
    selection_bias=boolean,
    groups=count,
    active_groups=count,
    group_score=Choice(("best", "best-two")),
    scale=number,
    mixer_epsilon=number,
    bias=boolean,
    norm=Nullable(_NORM),
    expert_scales=boolean,
    weighs_inputs=boolean,
)
_EXPERTS = Built(
    Experts,
    expert=_MLP,
    count=count,
    active=count,
    router=_ROUTER,
    shared=Nullable(_MLP),
    shared_gate=boolean,
    branch_norm=Nullable(_NORM),
)
_MAMBA2 = Built(
    Mamba2,
    heads=count,
    head_dim=count,
    state_size=count,
    groups=count,
    conv_width=count,
    conv_bias=boolean,
    norm=_NORM,
    norm_groups=count,
    bias=boolean,
    least_step=number,
    most_step=Nullable(number),
)
_DELTA_NET = Built(
    DeltaNet, key_heads=count, value_heads=count, key_dim=count, value_dim=count, conv_width=count, norm=_NORM
)
_OP = OneOf(
    {
        "attention": _ATTENTION,
        "latent-attention": _LATENT_ATTENTION,
        "mlp": _MLP,
        "experts": _EXPERTS,
        "layer-input-gate": Built(LayerInputGate, width=count, activation=ACTIVATION),
        "mamba2": _MAMBA2,
        "delta-net": _DELTA_NET,
        "short-conv": Built(ShortConv, conv_width=count, bias=boolean),
    }
)
_SUBLAYER = Built(Sublayer, op=_OP, before=Nullable(_NORM), after=Nullable(_NORM), on_sum=Nullable(_NORM), scale=number)
_EMBEDDING = Built(
    Embedding,
    vocab_size=count,
    scale=number,
    projected_from=Nullable(count),
    learned_positions=boolean,
    norm=Nullable(_NORM),
    layer_inputs=Nullable(Built(LayerInputs, width=count, norm=_NORM)),
)
_CONFIG = Built(
    Config,
    hidden_size=count,
    context=count,
    embedding=_EMBEDDING,
    layers=[Built(Layer, sublayers=[_SUBLAYER], parallel=boolean, gain=boolean)],
    final_norm=Nullable(_NORM),
    head=Built(LmHead, tied=boolean, bias=boolean, scale=number, soft_cap=Nullable(number)),
)


def read_ext_config(value: Any, origin: str) -> Config:
    config: Config = parse(_CONFIG, value, origin, "ext_config")
    return config
