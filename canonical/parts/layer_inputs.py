"""Per-layer embeddings, as in Gemma 4: a short vector for each token and layer, and the op that takes it in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op, Part
from .mlp import Activation
from .norm import Norm
from .tensor_spec import TensorSpec, tensor


@dataclass(frozen=True)
class LayerInputs(Part):
    """(norm(projection(x) / sqrt(hidden_size)) + table[id] * sqrt(width)) / sqrt(2).

    x is the first layer's input. The table and the projection give `width` values for each layer in turn.
    """

    width: int
    norm: Norm
    """On each layer's values alone, with one gain for all."""

    NEEDS_FEATURE = False
    POSITIVE = ("width",)

    def tensors(self, hidden_size: int, vocab_size: int, layers: int) -> Iterator[TensorSpec]:
        yield tensor("layer_inputs.table", "weight", (vocab_size, layers * self.width), "embedding")
        yield tensor("layer_inputs.projection", "weight", (layers * self.width, hidden_size), "linear")
        yield from self.norm.tensors("layer_inputs.norm", self.width)


@dataclass(frozen=True)
class LayerInputGate(Op):
    """out(act(gate(x)) * this layer's input)."""

    width: int
    activation: Activation

    NAME = "input"
    GROUP = "input"
    MIXES_TOKENS = False
    FREE_FIELDS = ("activation",)
    FEATURES = (Feature("layer-input-gate", "layers that take in an embedding of their own"),)

    @property
    def takes_input_norm(self) -> bool:
        return False

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        yield tensor(f"{name}.gate", "weight", (self.width, hidden_size), "linear")
        yield tensor(f"{name}.out", "weight", (hidden_size, self.width), "linear", is_output=True)
