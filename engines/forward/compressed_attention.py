"""The arithmetic of `CompressedAttention` and its `Compressor`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.parts.attention import Attention
from ...canonical.parts.compressed_attention import CompressedAttention, Compressor
from ...canonical.parts.rope import Rope
from ...tensors.arrays import join, namespace, split_columns
from ...tensors.dtypes import Array
from .attention import attend
from .functions import rotate, softmax
from .indexers import best_keys, sight_of
from .state import State
from .weights import Weights


def run_compressed_attention(op: CompressedAttention, name: str, x: Array, weights: Weights, state: State) -> Array:
    positions = state.positions[-len(x) :]

    def queries_of(module: str, head_dim: int) -> Array:
        return weights.linear(f"{name}.{module}", q_latent).reshape(len(x), -1, head_dim)

    def rotated(heads: Array, by: Array = positions) -> Array:
        return _rotate_last(heads, op.rope, by, state.length)

    q_latent = weights.norm(f"{name}.q_latent_norm", op.norm, weights.linear(f"{name}.q_down", x))
    queries = weights.norm(f"{name}.q_norm", replace(op.norm, gain=False), queries_of("q_up", op.head_dim))
    keys = weights.norm(f"{name}.kv_norm", op.norm, weights.linear(f"{name}.kv", x))
    keys = state.cached(f"{name}.keys", rotated(keys[:, None]))

    # Summaries stand before the tokens' own keys, each where its run ends, so that no earlier query sees it.
    ends, picks = state.positions[:0], None
    if op.compressor:
        ends = state.positions[op.compressor.ratio - 1 :: op.compressor.ratio]
        keys = join([_summaries(op, op.compressor, f"{name}.compressor", x, weights, state), keys])
    if op.compressor and op.indexer:
        summaries = _summaries(op, op.compressor, f"{name}.indexer.compressor", x, weights, state)[:, 0]
        asking = rotated(queries_of("indexer.q", op.indexer.head_dim))
        head_weights = weights.linear(f"{name}.indexer.head_weights", x)
        if len(summaries):
            picks = best_keys(op.indexer, asking, head_weights, summaries, ends, positions)

    def sees(rows: slice) -> Array:
        in_window = positions[rows, None] - state.positions < op.window
        picked = np.ones((len(in_window), len(ends)), bool) if picks is None else sight_of(picks, len(ends))(rows)
        return np.concatenate([picked, in_window], axis=-1)

    as_plain, sinks = Attention(op.heads, 1, op.head_dim), weights.whole(f"{name}.sinks.weight")
    result = attend(as_plain, rotated(queries), keys, keys, np.concatenate([ends, state.positions]), sinks, sees)
    groups = rotated(result.reshape(queries.shape), -positions).reshape(len(x), op.out_groups, -1)
    narrowed = [weights.linear(f"{name}.o_down.{group}", groups[:, group]) for group in range(op.out_groups)]
    return weights.linear(f"{name}.o", join(narrowed, axis=-1))


def _summaries(
    op: CompressedAttention, compressor: Compressor, name: str, x: Array, weights: Weights, state: State
) -> Array:
    """[complete runs, 1, channels]."""
    runs = len(state.positions) // compressor.ratio

    def by_run(part: str) -> Array:
        """[runs, channels, tokens]."""
        projected = state.cached(f"{name}.{part}", weights.linear(f"{name}.{part}", x))
        shape = (runs, compressor.ratio, projected.shape[1])
        return projected[: runs * compressor.ratio].reshape(shape).swapaxes(1, 2)

    values, logits = by_run("kv"), by_run("gate") + weights.whole(f"{name}.offsets.weight").T
    if compressor.overlaps:
        values, logits = _with_run_before(values, 0), _with_run_before(logits, -np.inf)
    summaries: Array = (values * softmax(logits)).sum(axis=-1)[:, None]
    if not runs:
        return summaries
    starts = state.positions[:: compressor.ratio][:runs]
    return _rotate_last(weights.norm(f"{name}.norm", op.norm, summaries), op.rope, starts, state.length)


def _with_run_before(by_run: Array, before_the_first: float) -> Array:
    half = by_run.shape[1] // 2
    for_the_next, own = by_run[:, :half], by_run[:, half:]
    earlier = join([namespace(own).full_like(own[:1], before_the_first), for_the_next[:-1]])
    return join([earlier, own], axis=-1)


def _rotate_last(heads: Array, rope: Rope, positions: Array, length: int) -> Array:
    """Rope on neighbouring pairs of the last channels."""
    plain, pairs = split_columns(heads, [heads.shape[-1] - rope.dims])
    halves = rotate(join([pairs[..., 0::2], pairs[..., 1::2]], axis=-1), rope, positions, length)
    pairs = namespace(heads).stack(split_columns(halves, [rope.dims // 2]), axis=-1).reshape(pairs.shape)
    return join([plain, pairs], axis=-1)
