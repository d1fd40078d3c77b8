"""What the three Gemma classes ask of a model, and the config keys of the later two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention


def objections(config: Config) -> Iterator[str]:
    if not math.isclose(config.embedding.scale, math.sqrt(config.hidden_size), rel_tol=1e-6):
        yield "an embedding scale other than the root of the hidden size"
    if _period(config) is None:
        yield "layers that differ in more than a rope which changes on every nth layer, and is scaled only there"


def two_ropes(config: Config) -> dict[str, Any]:
    period = _period(config)
    assert period
    local, overall = config.layers[0].attention, config.layers[min(period, len(config.layers)) - 1].attention
    assert local.rope and overall.rope
    return {
        "rotary_base": overall.rope.theta,
        "rope_local_base_freq": local.rope.theta,
        "_sliding_window_pattern": period,
        "sliding_window": local.window,
    }


def scales(config: Config) -> dict[str, Any]:
    return {
        "query_pre_attn_scalar": round(config.layers[0].attention.score_scale ** -2, 9),
        "final_logit_softcapping": config.head.soft_cap,
    }


def _period(config: Config) -> int | None:
    """The n for which every nth layer has one rope and all others another, unscaled. Windows settle a tie."""
    layers = config.layers
    ropes = [layer.attention.rope for layer in layers]
    rest = {layer.map(Attention, lambda each: replace(each, rope=None, window=None)) for layer in layers}
    if len(rest) > 1:
        return None

    def fits(period: int) -> bool:
        pairs = {(number % period == 0, rope) for number, rope in enumerate(ropes, 1)}
        local = dict(pairs).get(False)
        return len(pairs) == len(dict(pairs)) and not (local and local.scaling)

    def stray_windows(period: int) -> int:
        return sum((n % period == 0) == bool(layer.attention.window) for n, layer in enumerate(layers, 1))

    return min(filter(fits, range(1, len(layers) + 2)), key=stray_windows, default=None)
