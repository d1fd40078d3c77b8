"""The parts of the forward pass that have no weights, in fp32."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...canonical.parts.mlp import Activation
from ...canonical.parts.rope import Rope
from ...tensors.arrays import beside, join, namespace, split_columns
from ...tensors.dtypes import F32, Array


def sigmoid(x: Array) -> Array:
    """By way of tanh, which cannot overflow. In place, as the widest arrays of a layer pass through it."""
    result: Array = 0.5 * x
    namespace(x).tanh(result, out=result)
    result += 1
    result *= 0.5
    return result


def silu(x: Array) -> Array:
    result = sigmoid(x)
    result *= x
    return result


def softplus(x: Array) -> Array:
    xp = namespace(x)
    result: Array = xp.logaddexp(xp.zeros_like(x), x)
    return result


def xielu(x: Array, alpha_p: Array, alpha_n: Array, beta: Array, eps: Array) -> Array:
    """A parabola above 0, and below it the integral of an ELU."""
    xp = namespace(x)
    below = (xp.expm1(xp.minimum(x, eps)) - x) * (beta + softplus(alpha_n))
    result: Array = xp.where(x > 0, softplus(alpha_p) * x * x, below) + beta * x
    return result


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun's 7.1.26, good to 1.5e-7. numpy has no erf, and scipy is too large to install for it."""
    xp = namespace(x)
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = xp.copysign(1 - series * xp.exp(-x * x), x)
    return result


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": silu,
    "gelu-erf": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu-tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "quick-gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: x.clip(min=0),
    "relu2": lambda x: x.clip(min=0) ** 2,
}


def softmax(x: Array) -> Array:
    xp = namespace(x)
    weights: Array = x - xp.amax(x, axis=-1, keepdims=True)
    xp.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * namespace(x).tanh(x / cap)


def rotate(heads: Array, rope: Rope, positions: Array, length: int) -> Array:
    """Apply rope to [tokens, heads, channels], in a sequence of `length` tokens."""
    angles = positions[:, None, None] * rope.frequencies(length)
    cos, sin = (beside(heads, (rope.magnitude * turn(angles)).astype(F32)) for turn in (np.cos, np.sin))
    first, second, rest = split_columns(heads, [rope.dims // 2, rope.dims])
    return join([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
