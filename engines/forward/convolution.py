"""The arithmetic of `ShortConv`, and the convolution that recurrent ops share with it."""

from __future__ import annotations

from ...canonical.parts.short_conv import ShortConv
from ...tensors.arrays import join, split_columns, zeros
from ...tensors.dtypes import Array
from .state import State
from .weights import Weights


def run_short_conv(conv: ShortConv, name: str, x: Array, weights: Weights, state: State) -> Array:
    b, c, inputs = split_columns(weights.linear(f"{name}.in", x), [x.shape[1], 2 * x.shape[1]])
    return weights.linear(f"{name}.out", c * causal_convolution(f"{name}.conv", b * inputs, conv.bias, weights, state))


def causal_convolution(module: str, x: Array, bias: bool, weights: Weights, state: State, dilation: int = 1) -> Array:
    """Each channel on its own, over this token and earlier ones that lie `dilation` apart."""
    taps = weights.whole(f"{module}.weight").T
    earlier = state.recurrent.get(module, zeros(((len(taps) - 1) * dilation, x.shape[1]), like=x))
    padded = join([earlier, x])
    state.recurrent[module] = join([padded[len(x) :]])  # A copy, which lets the rest go.
    result = zeros(x.shape, like=x)
    for index, tap in enumerate(taps):
        result += padded[index * dilation :][: len(x)] * tap
    return result + weights.whole(f"{module}.bias") if bias else result
