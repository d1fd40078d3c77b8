"""What a part says about each of its tensors, so that nobody has to guess from a name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor

Shape = tuple[int, ...]
Role = Literal[
    "embedding",
    "positions",
    "lm_head",
    "norm",
    "router",
    "query",
    "key",
    "value",
    "attention_output",
    "mlp",
    "linear",  # any other linear layer
    "steering",  # a linear layer that steers sparse attention or streams, which consumers take only in floats
    "mixing",  # a linear layer between residual streams, which only llama.cpp takes quantised
    "choices",  # whole numbers that pick experts or rows, held as floats
    "other",  # no linear layer: a convolution, or a recurrence's parameters
]
_LINEAR_ROLES = frozenset({"query", "key", "value", "attention_output", "mlp", "linear"})
DIGITS = 8
"""A number of 64 bits is held as a row of its bytes, the lowest first, which any float holds exactly."""


def from_digits(digits: Array) -> Array:
    return np.ascontiguousarray(digits, np.uint8).view("<i8").ravel()


class RotaryRows(NamedTuple):
    """Rope turns `dims` rows, from `start` on, in each run of `period` rows."""

    period: int
    dims: int
    start: int = 0

    def interleaved_order(self, rows: int) -> Array:
        """The order that brings each canonical pair of rows (i, i + dims/2) to (2i, 2i + 1)."""
        run = np.arange(self.period)
        turned = slice(self.start, self.start + self.dims)
        run[turned] = run[turned].reshape(2, -1).T.ravel()
        return (np.arange(0, rows, self.period)[:, None] + run).ravel()

    def to_interleaved(self, tensor: Tensor) -> Tensor:
        return tensor.take(self.interleaved_order(tensor.rows))

    def from_interleaved(self, tensor: Tensor) -> Tensor:
        return tensor.take(np.argsort(self.interleaved_order(tensor.rows)))


class TensorSpec(NamedTuple):
    name: str
    """Its key in `Model.tensors`, such as "layers.3.mlp.experts.7.up.weight"."""
    layer: int | None
    module: str
    """The name without its numbers and its kind, such as "mlp.experts.up": the key of a naming."""
    kind: Literal["weight", "bias"]
    shape: Shape
    """A matrix is [out, in]."""
    role: Role
    expert: int | None = None
    heads: int = 0
    """How many attention heads share out its rows, or how many shards of a table."""
    rotary: RotaryRows | None = None
    keeps_precision: bool = False
    """Whether rounding it to 16 bits does harm, so that a cast leaves it alone where the target allows."""
    is_output: bool = False
    """Whether it belongs to the last projection of an op, which gives what joins the residual."""

    @property
    def is_layer_matrix(self) -> bool:
        """Whether it is the matrix of a linear layer in a layer, routers aside: what quantisers round."""
        return self.layer is not None and self.kind == "weight" and self.role in _LINEAR_ROLES

    def in_layer(self, layer: int | None) -> TensorSpec:
        """For a spec as a layer gives it, whose name does not yet say which layer that is."""
        return TensorSpec._make((layer_prefix(layer) + self.name, layer, *self[2:]))


def layer_prefix(layer: int | None) -> str:
    """What the canonical names of a layer's tensors start with."""
    return "" if layer is None else f"layers.{layer}."


def tensor(module: str, kind: Literal["weight", "bias"], shape: Shape, role: Role, **details: Any) -> TensorSpec:
    return TensorSpec(f"{module}.{kind}", None, module, kind, shape, role, **details)


def weight_and_bias(module: str, shape: Shape, bias: bool, role: Role, **details: Any) -> Iterator[TensorSpec]:
    """A weight, and if there is a `bias`, one value for each of its rows."""
    yield tensor(module, "weight", shape, role, **details)
    if bias:
        yield tensor(module, "bias", shape[:1], role, **details)
