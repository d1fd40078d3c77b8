"""The arithmetic of `Mlp`."""

from __future__ import annotations

from ...canonical.parts.mlp import XIELU, Mlp
from ...tensors.dtypes import Array
from .functions import ACTIVATIONS, xielu
from .state import State
from .weights import Weights


def run_mlp(mlp: Mlp, name: str, x: Array, weights: Weights, state: State) -> Array:
    up = weights.linear(f"{name}.up", x)
    if mlp.activation == "xielu":
        numbers = (weights.whole(f"{name}.{number}.weight") for number in XIELU)
        return weights.linear(f"{name}.down", xielu(up, *numbers))
    activation = ACTIVATIONS[mlp.activation]
    if not mlp.gated:
        return weights.linear(f"{name}.down", activation(up))
    gate = weights.linear(f"{name}.gate", x)
    if mlp.limit:
        up = up.clip(-mlp.limit, mlp.limit)
        gate = activation(gate).clip(max=mlp.limit) if mlp.limits_activation else activation(gate.clip(max=mlp.limit))
    else:
        gate = activation(gate)
    return weights.linear(f"{name}.down", gate * (up + mlp.up_offset))
