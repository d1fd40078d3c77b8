"""The arithmetic of `ShortConv`, and the convolution that recurrent ops share with it."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.short_conv import ShortConv
from ...tensors.dtypes import F32, Array
from .state import State
from .weights import Weights


def run_short_conv(conv: ShortConv, name: str, x: Array, weights: Weights, state: State) -> Array:
    b, c, inputs = np.split(weights.linear(f"{name}.in", x), 3, axis=-1)
    return weights.linear(f"{name}.out", c * causal_convolution(f"{name}.conv", b * inputs, conv.bias, weights, state))


def causal_convolution(module: str, x: Array, bias: bool, weights: Weights, state: State) -> Array:
    """Each channel on its own, over this token and those just before it."""
    taps = weights.whole(f"{module}.weight").T
    earlier = state.recurrent.get(module, np.zeros((len(taps) - 1, x.shape[1]), F32))
    padded = np.concatenate([earlier, x])
    state.recurrent[module] = padded[len(x) :].copy()
    result: Array = np.sum([padded[delay : delay + len(x)] * tap for delay, tap in enumerate(taps)], axis=0)
    return result + weights.whole(f"{module}.bias") if bias else result
