"""The arithmetic of hyper-connections. A token's streams lie end to end, as [tokens, count * hidden_size]."""

from __future__ import annotations

from collections.abc import Callable

from ...canonical.parts.norm import Norm
from ...canonical.parts.streams import GatedStreams, Streams
from ...tensors.dtypes import Array
from .functions import sigmoid, silu, softmax
from .weights import Weights

Merge = Callable[[Array], Array]
"""From an op's result to the new streams."""


def around_op(streams: Streams | GatedStreams, name: str, x: Array, weights: Weights) -> tuple[Array, Merge]:
    """What an op reads, and how its result joins the streams."""
    if isinstance(streams, GatedStreams):
        return _around_gated_op(streams, name, x, weights)
    reading, writing, mixing = _logits(streams, name, x, weights)
    mix = _doubly_stochastic(streams, mixing.reshape(len(x), streams.count, streams.count))

    def merge(result: Array) -> Array:
        kept = mix.swapaxes(1, 2) @ x.reshape(len(x), streams.count, -1)
        merged: Array = kept + 2 * sigmoid(writing)[:, :, None] * result[:, None]
        return merged.reshape(x.shape)

    return _weighted_sum(streams, reading, x), merge


def merge_streams(streams: Streams | GatedStreams, name: str, x: Array, weights: Weights) -> Array:
    """What the lm_head reads."""
    if isinstance(streams, GatedStreams):
        return _gated_mean(streams, name, weights.norm(f"{name}.norm", streams.norm, x, groups=streams.count), weights)
    return _weighted_sum(streams, _logits(streams, name, x, weights)[0], x)


def _around_gated_op(streams: GatedStreams, name: str, x: Array, weights: Weights) -> tuple[Array, Merge]:
    normed = weights.norm(f"{name}.norm", streams.norm, x, groups=streams.count)
    shares = 2 * sigmoid(weights.linear(f"{name}.inject", normed) / streams.count)

    def merge(result: Array) -> Array:
        merged: Array = x + (shares[:, :, None] * result[:, None]).reshape(x.shape)
        return merged

    return _gated_mean(streams, name, normed, weights), merge


def _gated_mean(streams: GatedStreams, name: str, normed: Array, weights: Weights) -> Array:
    latent = silu(weights.linear(f"{name}.down", normed) / streams.count)
    gated = normed * sigmoid(weights.linear(f"{name}.up", latent))
    result: Array = gated.reshape(len(normed), streams.count, -1).mean(axis=1)
    return result


def _logits(streams: Streams, name: str, x: Array, weights: Weights) -> list[Array]:
    normed = weights.norm(name, Norm(eps=streams.norm_eps, gain=False), x)
    products = normed @ weights.whole(f"{name}.weight").T
    scales, bias = weights.whole(f"{name}.scales.weight"), weights.whole(f"{name}.bias")
    sets = [slice(0, streams.count), slice(streams.count, 2 * streams.count), slice(2 * streams.count, None)]
    return [products[:, each] * scales[index] + bias[each] for index, each in enumerate(sets[: len(scales)])]


def _weighted_sum(streams: Streams, logits: Array, x: Array) -> Array:
    result: Array = (sigmoid(logits)[:, None] + streams.eps) @ x.reshape(len(x), streams.count, -1)
    return result[:, 0]


def _doubly_stochastic(streams: Streams, logits: Array) -> Array:
    mix = softmax(logits) + streams.eps
    for axis in [-2, *[-1, -2] * (streams.rounds - 1)]:
        mix = mix / (mix.sum(axis=axis, keepdims=True) + streams.eps)
    return mix
