"""The rules of the architectures whose files list for each layer whether it has the window, and often its heads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.rope import Llama3Scaling, Rope
from .rope import Scalings, state_rope
from .sizes import by_layer
from .statement import Statement, only, require

BY_LAYER = ("heads", "kv_heads", "sinks")
_TABLE = "rope_freqs.weight"


def mimo_attention(config: Config, statement: Statement) -> None:
    full, _ = _state_attention(config, statement)
    require(not full.scaling, "has no rope scaling")
    first = config.layers[0].attention
    only((layer.attention.heads for layer in config.layers), "count of heads")
    statement.keys["attention.value_length"] = first.value_head_dim
    statement.keys["attention.value_scale"] = float(first.value_scale)


def step_attention(config: Config, statement: Statement) -> None:
    full, local = _state_attention(config, statement)
    statement.keys["rope.dimension_count"] = 2 * full.dims  # llama.cpp halves it.
    if full.scaling:  # The table is as long as the wider rope needs.
        padding = max(local.dims - full.dims, 0) // 2
        statement.tables[_TABLE] = np.pad(statement.tables[_TABLE], (0, padding), constant_values=1)


def cohere_attention(config: Config, statement: Statement) -> None:
    """The layers with the window have rope, and so have the dense ones."""
    attentions = [layer.attention for layer in config.layers]
    require(all(layer.attention.rope for layer in config.layers if not layer.experts), "has rope in its dense layers")
    is_local = [bool(layer.attention.rope if layer.experts else layer.attention.window) for layer in config.layers]
    windows = (each.window for each, local in zip(attentions, is_local, strict=True) if local)
    require(all(each.rope for each in attentions if each.window), "has rope in the layers with the window")
    require(any(is_local) and not all(is_local), "needs layers both with and without the sliding window")
    only(config.find_all(Rope), "rope")
    state_rope(config.first(Rope), Scalings(), statement)
    window = only(windows, "window")
    statement.keys["attention.sliding_window"] = window or config.context
    statement.keys["attention.sliding_window_pattern"] = np.array(is_local)


def _state_attention(config: Config, statement: Statement) -> tuple[Rope, Rope]:
    """Returns the rope of the layers without the window, and of those with it."""
    attentions = [layer.attention for layer in config.layers]
    window = only((each.window for each in attentions if each.window), "window")
    full = only((each.rope for each in attentions if not each.window), "rope")
    local = only((each.rope for each in attentions if each.window), "rope")
    require(full and local, "needs layers both with and without the sliding window")
    assert window and full and local
    is_right = not local.scaling and (not full.scaling or isinstance(full.scaling, Llama3Scaling))
    require(is_right, "has no rope scaling but Llama 3's, and none in its local layers")
    state_rope(full, Scalings(divisors=True), statement)
    statement.keys |= {
        "attention.head_count": by_layer([each.heads for each in attentions]),
        "attention.head_count_kv": by_layer([each.kv_heads for each in attentions]),
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": np.array([each.window is not None for each in attentions]),
        "rope.freq_base_swa": float(local.theta),
        "rope.dimension_count_swa": local.dims,
    }
    return full, local


def any_layers(config: Config, statement: Statement) -> None:
    """Its tensors tell whether a layer has experts."""


def without_limits(config: Config) -> Config:
    """For `Architecture.common`."""
    return config.map(Mlp, lambda mlp: replace(mlp, limit=None, limits_activation=False))


def step_limits(config: Config, statement: Statement) -> None:
    """A dense MLP goes by the key of the shared experts."""
    require(all(mlp.limits_activation for mlp in config.find_all(Mlp) if mlp.limit), "clamps after the activation")
    routed = [layer.mlp.limit if layer.experts else 0 for layer in config.layers]
    shared = [((layer.experts and layer.experts.shared) or layer.mlp).limit for layer in config.layers]
    for key, limits in (("swiglu_clamp_exp", routed), ("swiglu_clamp_shexp", shared)):
        statement.keys[key] = np.array([limit or 0 for limit in limits], np.float32)
