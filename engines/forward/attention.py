"""The arithmetic of `Attention`."""

from __future__ import annotations

import math

import numpy as np

from ...canonical.parts.attention import Attention
from ...tensors.dtypes import F32, Array
from .functions import rotate, soft_cap, softmax
from .state import State
from .weights import Weights

_SCORES = 4 << 20
"""How many attention scores are held at once."""


def run_attention(attention: Attention, name: str, x: Array, weights: Weights, state: State) -> Array:
    def heads(part: str) -> Array:
        result = weights.linear(f"{name}.{part}", x)
        by_head = (len(x), -1, attention.head_dim)
        if attention.qkv_clip:
            result = np.clip(result, -attention.qkv_clip, attention.qkv_clip)
        if part != "v" and attention.qk_norm:
            spans = result.reshape(by_head) if attention.qk_norm_span == "head" else result
            result = weights.norm(f"{name}.{part}_norm", attention.qk_norm, spans)
        result = result.reshape(by_head)
        if part != "v" and attention.rope:
            result = rotate(result, attention.rope, state.positions[-len(x) :], state.length)
        return result

    keys, values = (state.cached(f"{name}.{part}", heads(part)) for part in "kv")
    return weights.linear(f"{name}.o", attend(attention, heads("q"), keys, values, state.positions))


def attend(attention: Attention, queries: Array, keys: Array, values: Array, positions: Array) -> Array:
    """Attention over [tokens, heads, channels]. The queries are those of the last of `positions`."""
    count, group = len(queries), attention.heads // attention.kv_heads
    result = np.empty((count, attention.heads * values.shape[-1]), F32)
    grouped = queries.reshape(count, attention.kv_heads, group, -1).transpose(1, 2, 0, 3)
    keys, values = keys.transpose(1, 2, 0)[:, None], values.transpose(1, 0, 2)[:, None]
    step = max(1, _SCORES // (attention.heads * len(positions)))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        distance = positions[-count:][rows, None] - positions
        hidden = (distance < 0) | (distance >= (attention.window or math.inf))
        scores = soft_cap(grouped[:, :, rows] @ keys * attention.score_scale, attention.soft_cap)
        mixed = softmax(np.where(hidden, F32.type(-np.inf), scores)) @ values
        result[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(distance), -1)
    return result
