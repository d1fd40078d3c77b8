"""How a family names and lays out its tensors, in both directions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...canonical.config import Config, Shape, TensorName
from ...tensors.compose import concat, split, zeros
from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor

QKV = ("attn.q", "attn.k", "attn.v")


@dataclass
class Slot:
    """One tensor of a checkpoint, and the canonical tensors whose rows it holds end to end."""

    parts: dict[str, Shape] = field(default_factory=dict)
    transposed: bool = False
    spare_rows: int = 0
    """Leading rows that the model never reads."""
    stacked: int = 0
    """The number of experts along an extra first axis."""
    interleaved: int = 0
    """The number of heads, if the parts take turns head by head."""

    @property
    def matrix_shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (self.spare_rows + sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def shape(self) -> Shape:
        rows, *rest = shape = self.matrix_shape
        if self.stacked:
            return (self.stacked, rows // self.stacked, *rest)
        return shape[::-1] if self.transposed else shape

    def read(self, stored: Tensor) -> dict[str, Tensor]:
        return self.split(
            stored.T if self.transposed else stored.reshape(*self.matrix_shape) if self.stacked else stored
        )

    def write(self, tensors: Mapping[str, Tensor]) -> Tensor:
        matrix = self.join(tensors)
        return matrix.T if self.transposed else matrix.reshape(*self.shape) if self.stacked else matrix

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        """The canonical tensors in a matrix that is [out, in], with its rows in the checkpoint's order."""
        if self.interleaved:
            matrix = matrix.take(np.argsort(self._turns()))
        sizes = [shape[0] for shape in self.parts.values()]
        return dict(zip(self.parts, split(matrix[self.spare_rows :], sizes), strict=True))

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `split`."""
        matrix = concat([tensors[name] for name in self.parts])
        if self.spare_rows:
            matrix = concat([zeros((self.spare_rows, matrix.columns), matrix.dtype), matrix])
        return matrix.take(self._turns()) if self.interleaved else matrix

    def _turns(self) -> Array:
        rows = np.arange(self.matrix_shape[0])
        parts = np.split(rows, np.cumsum([shape[0] for shape in self.parts.values()])[:-1])
        return np.hstack([part.reshape(self.interleaved, -1) for part in parts]).ravel()


@dataclass(frozen=True)
class Naming:
    modules: Mapping[str, str]
    """The checkpoint's name for each canonical module; within a layer, what follows the layer's prefix.

    Modules that are given the same name are fused by rows. Experts are "mlp.experts.gate" and so on: their name has an
    `{expert}`, or else is that of one tensor that stacks them all. `{end}` is the number after the last layer's.
    """
    base: str = "model."
    """Starts every name but the head's, except in a model that was saved without its head."""
    layer: str = "layers.{}."
    first_layer: int = 0
    transposed: bool = False
    """Whether the matrices in the layers are [in, out]."""
    position_offset: int = 0
    """Position p reads row p + offset."""
    interleaved: bool = False
    """Whether fused q, k and v take turns head by head."""
    buffers: str = r"rotary_emb\.\w+|position_ids"
    """A pattern for the last components of names that hold no weights."""
    left_out: str | None = None
    """A pattern for the start of names that belong to something other than the language model."""

    def having(self, modules: Mapping[str, str]) -> Naming:
        """This naming with some modules added or renamed."""
        return replace(self, modules={**self.modules, **modules})

    def is_buffer(self, name: str) -> bool:
        return re.search(rf"(^|\.)({self.buffers})$", name) is not None

    def is_left_out(self, name: str) -> bool:
        return self.left_out is not None and re.match(self.left_out, name) is not None

    def slots(self, config: Config) -> dict[str, Slot]:
        """Every tensor of a checkpoint of `config`, by its name there."""
        slots: dict[str, Slot] = {}
        end = self.first_layer + len(config.layers)
        for canonical, shape in config.shapes().items():
            layer, expert, module, kind = TensorName.parse(canonical)
            template = self.modules[module]
            prefix = "" if module == "head" else self.base
            prefix += "" if layer is None else self.layer.format(self.first_layer + layer)
            stacked = 0 if expert is None or "{expert}" in template else expert + 1
            name = prefix + template.format(expert=expert, end=end) + ("" if stacked else f".{kind}")
            slot = slots.setdefault(name, Slot())
            slot.parts[canonical] = shape
            slot.transposed = self.transposed and layer is not None and len(shape) == 2
            slot.spare_rows = self.position_offset if module == "positions" else 0
            slot.stacked = stacked
            slot.interleaved = config.layers[0].attention.kv_heads if self.interleaved and module in QKV else 0
        return slots
