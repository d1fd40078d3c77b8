"""The arithmetic of `Attention`."""

from __future__ import annotations

import math

import numpy as np

from ...canonical.parts.attention import Attention
from ...canonical.parts.indexers import BlockIndexer, PooledIndexer
from ...tensors.arrays import beside, join, namespace, repeat, zeros
from ...tensors.dtypes import F32, Array
from .functions import rotate, sigmoid, soft_cap, softmax
from .indexers import Sight, sight_of_blocks, sight_of_pools
from .state import State
from .weights import Weights

_SCORES = 4 << 20
"""How many attention scores are held at once."""
_QUERIES_AT_ONCE = 64
"""Few, as each run of queries skips the keys after its own."""


def run_attention(attention: Attention, name: str, x: Array, weights: Weights, state: State) -> Array:
    positions, by_head = state.positions[-len(x) :], (len(x), -1, attention.head_dim)

    def projected(part: str) -> Array:
        result = weights.linear(f"{name}.{part}", x)
        return result.clip(-attention.qkv_clip, attention.qkv_clip) if attention.qkv_clip else result

    def normed(part: str, heads: Array) -> Array:
        if not attention.qk_norm:
            return heads
        spans = heads if attention.qk_norm_span == "head" else heads.reshape(len(x), -1)
        groups = heads.shape[1] if attention.qk_norm_span == "each-head" else 1
        return weights.norm(f"{name}.{part}_norm", attention.qk_norm, spans, groups).reshape(by_head)

    def rotated(heads: Array) -> Array:
        return rotate(heads, attention.rope, positions, state.length) if attention.rope else heads

    def normed_and_rotated(part: str, flat: Array) -> Array:
        heads = flat.reshape(by_head)
        return normed(part, rotated(heads)) if attention.qk_norm_after_rope else rotated(normed(part, heads))

    queries = normed_and_rotated("q", projected("q"))
    if attention.temperature:
        queries = queries * beside(x, attention.temperature.factors(positions).astype(F32)[:, None, None])
    if attention.kv_layer is None:
        keys = projected("k")
        values = (keys if attention.v_from_k else projected("v")).reshape(len(x), attention.kv_heads, -1)
        values = values * attention.value_scale
        if attention.v_norm:
            values = weights.norm(f"{name}.v_norm", attention.v_norm, values)
        keys, values = state.cached(f"{name}.k", normed_and_rotated("k", keys)), state.cached(f"{name}.v", values)
    else:
        keys, values = (state.held(f"layers.{attention.kv_layer}.{attention.NAME}.{part}") for part in "kv")

    sinks = weights.whole(f"{name}.sinks.weight") if attention.sinks else None
    sees = None
    if isinstance(attention.indexer, BlockIndexer) and attention.rope:
        sees = sight_of_blocks(attention.indexer, attention.rope, f"{name}.indexer", x, weights, state)
    if isinstance(attention.indexer, PooledIndexer) and attention.rope:
        sees = sight_of_pools(attention.indexer, attention.rope, f"{name}.indexer", x, weights, state)
    result = attend(attention, queries, keys, values, state.positions, sinks, sees)
    if attention.head_gate:
        result *= repeat(sigmoid(weights.linear(f"{name}.head_gate", x)), attention.value_head_dim, axis=1)
    if attention.gated:
        result *= sigmoid(weights.linear(f"{name}.gate", x))
    return weights.linear(f"{name}.o", result)


def attend(
    attention: Attention,
    queries: Array,
    keys: Array,
    values: Array,
    positions: Array,
    sinks: Array | None = None,
    sees: Sight | None = None,
) -> Array:
    """Attention over [tokens, heads, channels]. The queries are those of the last of `positions`."""
    count, group = len(queries), attention.heads // attention.kv_heads
    result = zeros((count, attention.kv_heads, group, values.shape[-1]), like=queries)
    grouped = (queries * attention.score_scale).reshape(count, attention.kv_heads, group, -1)
    keys, values = keys.swapaxes(0, 1).swapaxes(1, 2), values.swapaxes(0, 1)
    step = min(_QUERIES_AT_ONCE, _SCORES // (attention.heads * len(positions))) or 1
    for start in range(0, count, step):
        rows, seen = slice(start, start + step), slice(len(positions) - count + start + step)
        asking = namespace(queries).moveaxis(grouped[rows], 0, 2)
        scores = asking.reshape(attention.kv_heads, -1, asking.shape[-1]) @ keys[..., seen]
        scores = soft_cap(scores.reshape(*asking.shape[:-1], -1), attention.soft_cap)
        scores += beside(scores, _by_position(attention, positions[-count:][rows, None], positions[seen]))
        if sees:
            scores += beside(scores, np.where(sees(rows)[..., seen], F32.type(0), F32.type(-np.inf)))
        mixed = _shares(scores, sinks).reshape(attention.kv_heads, -1, scores.shape[-1]) @ values[:, seen]
        result[rows] = namespace(queries).moveaxis(mixed.reshape(*asking.shape[:-1], -1), 2, 0)
    return result.reshape(count, -1)


def _by_position(attention: Attention, of_queries: Array, of_keys: Array) -> Array:
    """For scores of [kv heads, group, queries, keys]: ALiBi's bias, and minus infinity for what is hidden."""
    distance = of_queries - of_keys
    hidden = (distance < 0) | (distance >= (attention.window or math.inf))
    if attention.chunk:
        hidden |= distance > of_queries % attention.chunk
    bias: Array = np.where(hidden, F32.type(-np.inf), F32.type(0))
    if attention.alibi:
        slopes = attention.alibi.slopes(attention.heads, attention.score_scale).astype(F32)
        bias = bias - slopes.reshape(attention.kv_heads, -1, 1, 1) * distance.astype(F32)
    return bias


def _shares(scores: Array, sinks: Array | None) -> Array:
    if sinks is None:
        return softmax(scores)
    column = namespace(scores).broadcast_to(sinks.reshape(len(scores), -1, 1, 1), (*scores.shape[:-1], 1))
    return softmax(join([scores, column], axis=-1))[..., :-1]
