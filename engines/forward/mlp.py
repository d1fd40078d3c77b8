"""The arithmetic of `Mlp`."""

from __future__ import annotations

from ...canonical.parts.mlp import XIELU, Mlp
from ...tensors.dtypes import Array
from .functions import ACTIVATIONS, xielu
from .state import State
from .weights import Weights


def run_mlp(mlp: Mlp, name: str, x: Array, weights: Weights, state: State) -> Array:
    if mlp.activation == "xielu":
        numbers = (weights.whole(f"{name}.{number}.weight") for number in XIELU)
        return weights.linear(f"{name}.down", xielu(weights.linear(f"{name}.up", x), *numbers))
    activation = ACTIVATIONS[mlp.activation]
    if not mlp.gated:
        return weights.linear(f"{name}.down", activation(weights.linear(f"{name}.up", x)))
    gate = weights.linear(f"{name}.gate", x)
    if mlp.limit:
        gate = activation(gate).clip(max=mlp.limit) if mlp.limits_activation else activation(gate.clip(max=mlp.limit))
    else:
        gate = activation(gate)
    gate *= _clipped_and_offset(mlp, weights.linear(f"{name}.up", x))  # In place: these are a layer's widest arrays.
    return weights.linear(f"{name}.down", gate)


def _clipped_and_offset(mlp: Mlp, up: Array) -> Array:
    if mlp.limit:
        up = up.clip(-mlp.limit, mlp.limit)
    return up + mlp.up_offset if mlp.up_offset else up
