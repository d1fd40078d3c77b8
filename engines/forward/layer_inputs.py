"""The arithmetic of `LayerInputs` and `LayerInputGate`."""

from __future__ import annotations

from collections.abc import Sequence

from ...canonical.parts.layer_inputs import LayerInputGate, LayerInputs
from ...tensors.dtypes import Array
from .functions import ACTIVATIONS
from .state import State
from .weights import Weights


def layer_inputs(inputs: LayerInputs, ids: Sequence[int], x: Array, weights: Weights) -> Array:
    """As [tokens, layers, width]."""
    by_layer = (len(x), -1, inputs.width)
    projected = weights.linear("layer_inputs.projection", x).reshape(by_layer) * x.shape[1] ** -0.5
    looked_up = weights.rows("layer_inputs.table.weight", ids).reshape(by_layer) * inputs.width**0.5
    result: Array = (weights.norm("layer_inputs.norm", inputs.norm, projected) + looked_up) * 0.5**0.5
    return result


def run_layer_input_gate(gate: LayerInputGate, name: str, x: Array, weights: Weights, state: State) -> Array:
    opening = ACTIVATIONS[gate.activation](weights.linear(f"{name}.gate", x))
    return weights.linear(f"{name}.out", opening * state.layer_input)
