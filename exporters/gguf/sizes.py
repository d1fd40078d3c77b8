"""The keys that every architecture spells alike: one function for each kind of part."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.layer import Layer
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.short_conv import ShortConv
from ...runtime_formats.gguf.writer import Value
from .statement import Statement, require

MOST_LAYERS = MOST_EXPERTS = 512
_SCORES = {"softmax": 1, "sigmoid": 2, "sqrt-softplus": 4}


def state_sizes(config: Config, statement: Statement) -> None:
    require(len(config.layers) <= MOST_LAYERS, f"has at most {MOST_LAYERS} layers")
    require(config.context < 2**32, "holds its context length in 32 bits")
    norm, keys = config.first(Norm), statement.keys
    keys["block_count"] = len(config.layers)
    keys["context_length"] = config.context
    keys["embedding_length"] = config.hidden_size
    keys["vocab_size"] = config.vocab_size
    keys["attention.layer_norm_rms_epsilon" if norm.kind == "rms" else "attention.layer_norm_epsilon"] = float(norm.eps)
    dense = next((op.width for layer in config.layers for op in layer.ops if isinstance(op, Mlp)), None)
    keys["feed_forward_length"] = by_layer([_width(layer, dense) for layer in config.layers])
    if config.head.soft_cap:
        keys["final_logit_softcapping"] = float(config.head.soft_cap)
    if attention := config.find(Attention):
        keys |= _attention(attention)
        kv_heads = [attention.kv_heads if layer.find(Attention) else 0 for layer in config.layers]
        keys["attention.head_count_kv"] = by_layer(kv_heads)
    if experts := config.find(Experts):
        keys |= _experts(experts)
    if mamba := config.find(Mamba2):
        keys |= _mamba(mamba)
    if conv := config.find(ShortConv):
        require(not conv.bias, "has no biases in its convolutions")
        keys["shortconv.l_cache"] = conv.conv_width


def by_layer(values: Sequence[int]) -> Value:
    """A layer that lacks the op has 0, which is how llama.cpp tells the kinds of layer apart."""
    return values[0] if len(set(values)) == 1 else np.array(values, np.int32)


def _width(layer: Layer, dense: int | None) -> int:
    return (dense or layer.mlp.width) if layer.find(Mlp) else 0


def _attention(attention: Attention) -> dict[str, Value]:
    optional = {
        "attention.clamp_kqv": attention.qkv_clip,
        "attention.max_alibi_bias": attention.alibi and attention.alibi.max_bias,
        "attn_logit_softcapping": attention.soft_cap,
    }
    return {
        "attention.head_count": attention.heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        **{key: float(value) for key, value in optional.items() if value},
    }


def _experts(experts: Experts) -> dict[str, Value]:
    require(experts.count <= MOST_EXPERTS, f"has at most {MOST_EXPERTS} experts")
    router = experts.router
    keys: dict[str, Value] = {
        "expert_count": experts.count,
        "expert_used_count": experts.active,
        "expert_feed_forward_length": experts.expert.width,
        "expert_gating_func": _SCORES[router.score],
        "expert_weights_norm": router.renormalize,
        "expert_weights_scale": float(router.scale),
    }
    if experts.shared:
        keys["expert_shared_feed_forward_length"] = experts.shared.width
    if experts.latent:
        keys["moe_latent_size"] = experts.latent
    if router.groups > 1:
        require(router.active_groups < router.groups, "uses fewer groups of experts than it has")
    if experts.count > 1:
        keys |= {"expert_group_count": router.groups, "expert_group_used_count": router.active_groups}
    return keys


def _mamba(mamba: Mamba2) -> dict[str, Value]:
    require(not mamba.bias, "has no biases on Mamba's projections")
    require(mamba.conv_bias, "always has a bias on Mamba's convolution")
    require(not mamba.least_step and mamba.most_step is None, "has no limits on Mamba's time step")
    require(mamba.norm_groups == mamba.groups, "normalises each of Mamba's groups alone")
    require(mamba.width % mamba.state_size == 0, "needs a state size that divides Mamba's width")
    return {
        "ssm.conv_kernel": mamba.conv_width,
        "ssm.inner_size": mamba.width,
        "ssm.state_size": mamba.state_size,
        "ssm.time_step_rank": mamba.heads,
        "ssm.group_count": mamba.groups,
    }
