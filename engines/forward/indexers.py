"""The arithmetic of the indexers: which keys each query sees. Picks are numpy's on any device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...canonical.parts.indexers import BlockIndexer, Indexer, PooledIndexer
from ...canonical.parts.rope import Rope
from ...tensors.arrays import to_numpy
from ...tensors.dtypes import Array
from .functions import rotate
from .state import State
from .weights import Weights

Sight = Callable[[slice], Array]
"""For some of the queries, whether each sees each key: [queries, keys], or [kv heads, 1, queries, keys]."""

_SCORES = 4 << 20
"""How many scores are held at once."""


def pick_tokens(
    indexer: Indexer, rope: Rope, name: str, x: Array, q_latent: Array, weights: Weights, state: State
) -> Array:
    """For each new token, the indices of those that it sees."""
    positions = state.positions[-len(x) :]
    queries = weights.linear(f"{name}.q", q_latent).reshape(len(x), indexer.heads, -1)
    keys = weights.norm(f"{name}.k_norm", indexer.KEY_NORM, weights.linear(f"{name}.k", x))
    keys = state.cached(f"{name}.keys", rotate(keys[:, None], rope, positions, state.length)[:, 0])
    queries = rotate(queries, rope, positions, state.length)
    head_weights = weights.linear(f"{name}.head_weights", x)
    return best_keys(indexer, queries, head_weights, keys, state.positions, positions)


def best_keys(
    indexer: Indexer, queries: Array, head_weights: Array, keys: Array, of_keys: Array, of_queries: Array
) -> Array:
    """[queries, picks], given the positions of both. Where there are too few keys, the rest is 0, which is one of them.

    A query with too few earlier keys also picks later ones, which attention hides from it anyway.
    """
    picks = np.zeros((len(queries), indexer.picks), np.int64)
    step = max(1, _SCORES // (indexer.heads * len(keys)))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        scores = to_numpy(head_weights[rows, None] @ (queries[rows] @ keys.T).clip(min=0))[:, 0]
        scores = np.where(of_keys <= of_queries[rows, None], scores, -np.inf)
        picks[rows, : len(keys)] = _best(scores, indexer.picks)
    return picks


def sight_of(picks: Array, keys: int) -> Sight:
    return lambda rows: _marked(picks[rows], keys)


def sight_of_blocks(indexer: BlockIndexer, rope: Rope, name: str, x: Array, weights: Weights, state: State) -> Sight:
    positions = state.positions[-len(x) :]

    def heads(part: str) -> Array:
        projected = weights.linear(f"{name}.{part}", x).reshape(len(x), -1, indexer.head_dim)
        return rotate(weights.norm(f"{name}.{part}_norm", indexer.norm, projected), rope, positions, state.length)

    queries, keys = heads("q").swapaxes(0, 1), state.cached(f"{name}.keys", heads("k")[:, 0])
    blocks, starts, block_of_key = np.unique(state.positions // indexer.block, return_index=True, return_inverse=True)

    def sees(rows: slice) -> Array:
        scores = np.where(state.positions <= positions[rows, None], to_numpy(queries[:, rows] @ keys.T), -np.inf)
        distance = positions[rows, None] // indexer.block - blocks
        is_local = (distance >= 0) & (distance < indexer.local_blocks)
        by_block = np.where(is_local, np.inf, np.maximum.reduceat(scores, starts, axis=-1))
        return _marked(_best(by_block, indexer.picks), len(blocks))[:, None, :, block_of_key]

    return sees


def sight_of_pools(indexer: PooledIndexer, rope: Rope, name: str, x: Array, weights: Weights, state: State) -> Sight:
    def turned(part: str, heads: Array, positions: Array) -> Array:
        return rotate(weights.norm(f"{name}.{part}_norm", indexer.norm, heads), rope, positions, state.length)

    queries = weights.linear(f"{name}.q", x).reshape(len(x), indexer.heads, -1)
    keys = state.cached(f"{name}.keys", weights.linear(f"{name}.k", x))
    pools, block_of_key = len(keys) // indexer.block, np.arange(len(keys)) // indexer.block
    if not pools:
        return lambda rows: np.ones(len(keys), bool)
    pooled = keys[: pools * indexer.block].reshape(pools, 1, indexer.block, -1).mean(axis=2)
    pooled = turned("k", pooled, state.positions[:: indexer.block][:pools])[:, 0]
    queries = turned("q", queries, state.positions[-len(x) :])
    finished = (np.arange(len(keys) - len(x), len(keys))[:, None] + 1) // indexer.block

    def sees(rows: slice) -> Array:
        scores = to_numpy((queries[rows] @ pooled.T).clip(min=0).sum(axis=1))
        picks = _best(np.where(np.arange(pools) < finished[rows], scores, -np.inf), indexer.budget // indexer.block)
        seen: Array = _marked(picks, pools + 1)[:, block_of_key] | (block_of_key >= finished[rows])
        return seen

    return sees


def _best(scores: Array, count: int) -> Array:
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def _marked(indices: Array, length: int) -> Array:
    marks = np.zeros((*indices.shape[:-1], length), bool)
    np.put_along_axis(marks, indices, True, axis=-1)
    return marks
