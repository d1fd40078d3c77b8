"""The arithmetic of `NgramEmbedding`. Hashes are numpy's on any device."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.ngrams import NgramEmbedding
from ...canonical.parts.tensor_spec import from_digits
from ...common.errors import InputError
from ...tensors.arrays import namespace, to_numpy
from ...tensors.dtypes import Array
from .convolution import causal_convolution
from .functions import sigmoid, silu
from .state import State
from .weights import Weights

_LEAST_MATCH = 1e-6


def run_ngram_embedding(ngrams: NgramEmbedding, name: str, x: Array, weights: Weights, state: State) -> Array:
    xp = namespace(x)

    def normed(part: str, values: Array) -> Array:
        return weights.norm(f"{name}.{part}_norm", ngrams.norm, values, groups=ngrams.streams)

    rows = _table_rows(ngrams, name, weights, state)
    embedded = weights.rows(f"{name}.table.weight", rows.ravel().tolist()).reshape(len(x), -1)
    products = normed("key", weights.linear(f"{name}.key", embedded)) * normed("query", x)
    products = products.reshape(len(x), ngrams.streams, -1)
    match = products.sum(axis=-1, keepdims=True) * products.shape[-1] ** -0.5
    opening = sigmoid(xp.sign(match) * xp.sqrt(abs(match).clip(min=_LEAST_MATCH)))
    values: Array = (opening * weights.linear(f"{name}.value", embedded)[:, None]).reshape(x.shape)
    local = causal_convolution(f"{name}.conv", normed("conv", values), False, weights, state, dilation=ngrams.longest)
    result: Array = values + silu(local)
    return result


def _table_rows(ngrams: NgramEmbedding, name: str, weights: Weights, state: State) -> Array:
    """For each new token, the row that each head reads."""
    multipliers, offsets, sizes = (
        from_digits(to_numpy(weights.whole(f"{name}.{numbers}.weight")))
        for numbers in ("multipliers", "offsets", "sizes")
    )
    if (offsets < 0).any() or (sizes < 1).any() or (sizes > ngrams.rows - offsets).any():
        raise InputError(f"The heads of {name} do not lie within its {ngrams.rows:,} rows. The model is unsound.")
    hashes = np.bitwise_xor.accumulate(_latest_ids(ngrams, name, state) * multipliers, axis=1)[:, 1:]
    rows: Array = offsets + hashes.repeat(ngrams.heads_per_length, axis=1) % sizes
    return rows


def _latest_ids(ngrams: NgramEmbedding, name: str, state: State) -> Array:
    """For each new token, its id and then those before it, as [tokens, longest]."""
    ids = np.concatenate([state.recurrent.get(name, np.full(ngrams.longest - 1, ngrams.boundary)), state.ids])
    state.recurrent[name] = ids[len(state.ids) :]
    latest = np.lib.stride_tricks.sliding_window_view(ids, ngrams.longest)[:, ::-1].copy()
    earlier = latest[:, 1:]
    earlier[np.logical_or.accumulate(earlier == ngrams.boundary, axis=1)] = ngrams.boundary
    return latest
