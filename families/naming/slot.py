"""One tensor of a checkpoint, and the way between it and the canonical tensors that it holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...canonical.parts.tensor_spec import Shape
from ...tensors.compose import concat, split
from ...tensors.tensor import Tensor
from .steps import Specs, Step, Transpose


@dataclass(frozen=True)
class Slot:
    """The canonical tensors are fused by rows, and then go through the steps in order.

    Between those steps that keep it a matrix and the rest, it is the [out, in] matrix of a linear layer.
    """

    specs: Specs
    steps: Sequence[Step]

    def holds(self, canonical_name: str) -> bool:
        return any(spec.name == canonical_name for spec in self.specs)

    @property
    def is_transposed(self) -> bool:
        return any(isinstance(step, Transpose) for step in self.steps)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one canonical tensor as it is. Nearly all of a mixture's are."""
        return len(self.specs) == 1 and not self.steps

    def in_layer(self, layer: int | None) -> Slot:
        return Slot([spec.in_layer(layer) for spec in self.specs], self.steps)

    @cached_property
    def shape(self) -> Shape:
        """As it is stored."""
        shape = (sum(spec.shape[0] for spec in self.specs), *self.specs[0].shape[1:])
        for step in self.steps:
            shape = step.shape(shape, self.specs)
        return shape

    def write(self, tensors: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """The stored tensor, from canonical ones, whose names are `prefix` and those of the specs."""
        if self.is_plain:
            return tensors[prefix + self.specs[0].name]
        tensor = self.join(tensors, prefix)
        for step in self._steps(keeping_matrix=False):
            tensor = step.write(tensor, self.specs)
        return tensor

    def read(self, stored: Tensor) -> dict[str, Tensor]:
        """The inverse of `write`."""
        if self.is_plain:
            return {self.specs[0].name: stored}
        for step in reversed(self._steps(keeping_matrix=False)):
            stored = step.read(stored, self.specs)
        return self.split(stored)

    def join(self, tensors: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """The matrix, with its rows in the checkpoint's order, from canonical tensors."""
        matrix = concat([tensors[prefix + spec.name] for spec in self.specs])
        for step in self._steps(keeping_matrix=True):
            matrix = step.write(matrix, self.specs)
        return matrix

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        """The inverse of `join`."""
        for step in reversed(self._steps(keeping_matrix=True)):
            matrix = step.read(matrix, self.specs)
        if len(self.specs) == 1:
            return {self.specs[0].name: matrix}
        pieces = split(matrix, [spec.shape[0] for spec in self.specs])
        return {spec.name: piece for spec, piece in zip(self.specs, pieces, strict=True)}

    def _steps(self, keeping_matrix: bool) -> list[Step]:
        return [step for step in self.steps if step.KEEPS_MATRIX is keeping_matrix]
