"""The arithmetic of `Mlp`."""

from __future__ import annotations

from ...canonical.parts.mlp import Mlp
from ...tensors.dtypes import Array
from .functions import ACTIVATIONS
from .state import State
from .weights import Weights


def run_mlp(mlp: Mlp, name: str, x: Array, weights: Weights, state: State) -> Array:
    activation, up = ACTIVATIONS[mlp.activation], weights.linear(f"{name}.up", x)
    inner = activation(weights.linear(f"{name}.gate", x)) * up if mlp.gated else activation(up)
    return weights.linear(f"{name}.down", inner)
