"""The parts of the forward pass that have no weights, in fp32."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...canonical.parts.mlp import Activation
from ...canonical.parts.rope import Rope
from ...tensors.dtypes import F32, Array


def sigmoid(x: Array) -> Array:
    """By way of tanh, which cannot overflow."""
    result: Array = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


def silu(x: Array) -> Array:
    result: Array = x * sigmoid(x)
    return result


def softplus(x: Array) -> Array:
    result: Array = np.logaddexp(F32.type(0), x)
    return result


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun's 7.1.26, good to 1.5e-7. numpy has no erf, and scipy is too large to install for it."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = np.copysign(1 - series * np.exp(-x * x), x)
    return result


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": silu,
    "gelu-erf": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu-tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "quick-gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
}


def softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)


def rotate(heads: Array, rope: Rope, positions: Array, length: int) -> Array:
    """Apply rope to [tokens, heads, channels], in a sequence of `length` tokens."""
    angles = positions[:, None, None] * rope.frequencies(length)
    cos, sin = ((rope.magnitude * turn(angles)).astype(F32) for turn in (np.cos, np.sin))
    first, second, rest = np.split(heads, [rope.dims // 2, rope.dims], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
