"""The arithmetic of `Mlp`."""

from __future__ import annotations

from ...canonical.parts.mlp import Mlp
from ...tensors.dtypes import Array
from .functions import ACTIVATIONS
from .state import State
from .weights import Weights


def run_mlp(mlp: Mlp, name: str, x: Array, weights: Weights, state: State) -> Array:
    activation, up = ACTIVATIONS[mlp.activation], weights.linear(f"{name}.up", x)
    if not mlp.gated:
        return weights.linear(f"{name}.down", activation(up))
    gate = weights.linear(f"{name}.gate", x)
    if mlp.limit:
        gate, up = gate.clip(max=mlp.limit), up.clip(-mlp.limit, mlp.limit)
    return weights.linear(f"{name}.down", activation(gate) * (up + mlp.up_offset))
