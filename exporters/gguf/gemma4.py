"""Gemma 4, whose local and full layers differ in nearly everything."""

from __future__ import annotations

import math

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.layer_inputs import LayerInputGate
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import Rope
from ...tensors.dtypes import F32
from .sizes import by_layer
from .statement import Statement, only, require

BY_LAYER = ("head_dim", "kv_heads", "v_from_k", "kv_layer", "v_norm", "width")
_STILL = 1e30
"""The divisor of a frequency that is not to turn."""


def attention(config: Config, statement: Statement) -> None:
    attentions = [layer.attention.in_effect(config.context) for layer in config.layers]
    is_local = [bool(each.window) or each.rope != attentions[-1].rope for each in attentions]
    forms = {(local, each.first(Rope), each.window) for local, each in zip(is_local, attentions, strict=True)}
    by_kind = {local: (rope, window) for local, rope, window in forms}
    require(len(forms) == len(by_kind) == 2, "has one kind of local layer and one kind of full layer")
    local_rope, window = by_kind[True]
    full_rope, _ = by_kind[False]
    require(not (local_rope.scaling or full_rope.scaling or local_rope.still_pairs), "has no such rope scaling")
    for each in attentions:
        require(each.scale == 1, "has no scale on attention scores")
        require(each.v_norm == Norm(eps=config.wiring.norm.eps, gain=False), "has a norm without a gain on v")
    still = full_rope.still_pairs
    statement.tables["rope_freqs.weight"] = np.array([1] * (full_rope.dims // 2 - still) + [_STILL] * still, F32)
    for suffix, rope in (("", full_rope), ("_swa", local_rope)):
        statement.keys[f"rope.freq_base{suffix}"] = float(rope.theta)
        for key in ("rope.dimension_count", "attention.key_length", "attention.value_length"):
            statement.keys[key + suffix] = rope.dims
    statement.keys |= {
        "attention.sliding_window": window or config.context,
        "attention.sliding_window_pattern": np.array(is_local),
        "attention.head_count_kv": by_layer([each.kv_heads for each in attentions]),
        "attention.shared_kv_layers": _sharing_layers(attentions, is_local),
    }


def _sharing_layers(attentions: list[Attention], is_local: list[bool]) -> int:
    own = sum(each.kv_layer is None for each in attentions)
    sources = [None] * own + [own - 2 if local else own - 1 for local in is_local[own:]]
    is_right = [each.kv_layer for each in attentions] == sources
    require(is_right, "shares the keys of the last two layers that have any, a local one and then a full one")
    return len(attentions) - own


def layers(config: Config, statement: Statement) -> None:
    only((tuple(map(type, layer.ops)) for layer in config.layers), "kinds of sublayer")
    first, inputs = config.layers[0], config.embedding.layer_inputs
    gate, experts = first.find(LayerInputGate), first.experts
    require(config.wiring.placement == "pre" and config.wiring.norm.gain, "has a norm with a gain before each op")
    kinds = [op.NAME for op in first.ops]
    require(kinds == ["attn", "mlp", *(["input"] if inputs else [])], "has attention, an MLP and a per-layer input")
    require(not gate or gate.activation == "gelu-tanh", "has GELU on its per-layer inputs")
    require(
        math.isclose(config.embedding.scale, config.hidden_size**0.5), "scales embeddings by the root of their width"
    )
    dense = [experts.shared if experts and experts.shared else layer.mlp for layer in config.layers]
    statement.keys["feed_forward_length"] = by_layer([mlp.width for mlp in dense])
    statement.keys["embedding_length_per_layer_input"] = inputs.width if inputs else 0
