"""The invertible steps that lead from canonical tensors to the form in which a checkpoint stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...canonical.parts.tensor_spec import Shape, TensorSpec
from ...common.arithmetic import ceil_div
from ...quantization.packing.bit_fields import pack_fields, unpack_fields
from ...tensors.compose import concat, stack, zeros
from ...tensors.dtypes import F32, I64, U8, Array, DType
from ...tensors.tensor import Recoded, Tensor

Specs = Sequence[TensorSpec]
"""The canonical tensors that one stored tensor holds."""


class Step:
    """`write` goes towards the checkpoint, and `read` undoes it. Neither reads a value."""

    KEEPS_MATRIX: ClassVar[bool] = False
    """Whether the result is still [out, in]. Such steps come first, since an adapter is merged after them."""

    def applies(self, specs: Specs) -> bool:
        raise NotImplementedError

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        """That of the result of `write`."""
        return shape

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        raise NotImplementedError

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        raise NotImplementedError


class ReorderRows(Step):
    KEEPS_MATRIX = True

    def order(self, specs: Specs) -> Array:
        """For each stored row, the canonical one that it holds."""
        raise NotImplementedError

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.take(self.order(specs))

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.take(np.argsort(self.order(specs)))


def _rows_of_each(specs: Specs) -> list[Array]:
    ends = np.cumsum([spec.shape[0] for spec in specs])
    return np.split(np.arange(ends[-1]), ends[:-1])


@dataclass(frozen=True)
class InterleaveRope(ReorderRows):
    """Rope turns neighbouring rows (2i, 2i + 1) together, as in Meta's code. It comes before `InterleaveHeads`."""

    but: str | None = None
    """The start of the names of the modules whose rope pairs halves all the same."""

    def applies(self, specs: Specs) -> bool:
        return any(spec.rotary for spec in specs) and not (self.but and specs[0].module.startswith(self.but))

    def order(self, specs: Specs) -> Array:
        fused = zip(specs, _rows_of_each(specs), strict=True)
        return np.hstack([rows[s.rotary.interleaved_order(len(rows))] if s.rotary else rows for s, rows in fused])


@dataclass(frozen=True)
class InterleaveHeads(ReorderRows):
    """Fused q, k and v take turns: for each kv head its query heads, its key and its value."""

    module: str | None = None
    """Only the tensor that starts with this module, and not every fused one whose rows belong to heads."""

    def applies(self, specs: Specs) -> bool:
        return len(specs) > 1 and all(spec.heads for spec in specs) and self.module in (None, specs[0].module)

    def order(self, specs: Specs) -> Array:
        kv_heads = min(spec.heads for spec in specs)
        return np.hstack([rows.reshape(kv_heads, -1) for rows in _rows_of_each(specs)]).ravel()


@dataclass(frozen=True)
class InterleaveGate(ReorderRows):
    """The rows of each expert's gate and up projections take turns one by one."""

    def applies(self, specs: Specs) -> bool:
        return specs[0].expert is not None and len({spec.module for spec in specs}) == 2

    def order(self, specs: Specs) -> Array:
        width = specs[0].shape[0]
        return np.arange(len(specs) * width).reshape(-1, 2, width).transpose(0, 2, 1).ravel()


class Reshape(Step):
    """The same values in the same order, in the `shape` that a subclass gives."""

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.reshape(*self.shape(tensor.shape, specs))

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.reshape(*specs[0].shape)


@dataclass(frozen=True)
class OneRow(Reshape):
    """A vector is stored as [1, length]."""

    module: str

    def applies(self, specs: Specs) -> bool:
        return specs[0].module == self.module

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (1, *shape)


@dataclass(frozen=True)
class Scalars(Reshape):
    """These modules' single numbers are stored without an axis."""

    modules: Sequence[str]

    def applies(self, specs: Specs) -> bool:
        return specs[0].module in self.modules

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return ()


@dataclass(frozen=True)
class RowForEachHead(Reshape):
    """A norm with a gain for each head is stored as [heads, head size]."""

    def applies(self, specs: Specs) -> bool:
        return specs[0].role == "norm" and specs[0].heads > 0

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (specs[0].heads, shape[0] // specs[0].heads)


@dataclass(frozen=True)
class OneHead(Step):
    """Each head's share is a tensor of its own. A naming has this step for each name with a `{head}`.

    `read` gives only that share, so a reader joins those of all heads, in the order of the slots.
    The shards of a table are cut likewise, with a shorter last one.
    """

    index: int

    def applies(self, specs: Specs) -> bool:
        return True

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        rows = ceil_div(shape[0], specs[0].heads)
        return (min(rows, shape[0] - self.index * rows), *shape[1:])

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        rows = ceil_div(tensor.shape[0], specs[0].heads)
        return tensor[self.index * rows : (self.index + 1) * rows]

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor


@dataclass(frozen=True)
class OffsetPositions(Step):
    """Position p reads row p + `rows` of its table. The rows before are never read, and are written as zeros."""

    rows: int

    KEEPS_MATRIX = True

    def applies(self, specs: Specs) -> bool:
        return specs[0].role == "positions"

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (self.rows + shape[0], *shape[1:])

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return concat([zeros((self.rows, tensor.columns), tensor.dtype), tensor])

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor[self.rows :]


@dataclass(frozen=True)
class StackExperts(Reshape):
    """The experts lie along an extra first axis. A naming has this step for each name without an `{expert}`."""

    def applies(self, specs: Specs) -> bool:
        return specs[0].expert is not None

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        count = len({spec.expert for spec in specs})
        return (count, shape[0] // count, *shape[1:])

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        count, rows, *rest = tensor.shape
        return tensor.reshape(count * rows, *rest)


@dataclass(frozen=True)
class Transpose(Step):
    """Matrices are stored as [in, out], each on its own in a stack: those of `modules`, or else all in the layers."""

    modules: tuple[str, ...] = ()

    def applies(self, specs: Specs) -> bool:
        spec = specs[0]
        return len(spec.shape) == 2 and (spec.module in self.modules if self.modules else spec.layer is not None)

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (*shape[:-2], shape[-1], shape[-2])

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.T if len(tensor.shape) == 2 else stack([tensor[index].T for index in range(tensor.shape[0])])

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return self.write(tensor, specs)


@dataclass(frozen=True)
class FlattenExperts(Reshape):
    """A stack of experts is stored as one tall matrix. It is for namings that stack all their experts."""

    def applies(self, specs: Specs) -> bool:
        return specs[0].expert is not None

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        count, rows, *rest = shape
        return (count * rows, *rest)

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        count = len({spec.expert for spec in specs})
        return tensor.reshape(count, tensor.shape[0] // count, *tensor.shape[1:])


@dataclass(frozen=True)
class DepthwiseConv(Reshape):
    """torch stores the [channels, width] of a convolution over each channel alone as [channels, 1, width]."""

    module: str

    def applies(self, specs: Specs) -> bool:
        return (specs[0].module, specs[0].kind) == (self.module, "weight")

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (shape[0], 1, shape[1])


@dataclass(frozen=True)
class WholeNumbers(Step):
    """A table of experts' numbers is stored as integers. The canonical model has it in fp32, which holds them all."""

    dtype: DType = I64

    def applies(self, specs: Specs) -> bool:
        return specs[0].role == "choices"

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return Recoded(tensor, self.dtype, np.asarray)

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return Recoded(tensor, F32, np.asarray)


@dataclass(frozen=True)
class Digits(Step):
    """The numbers of an n-gram hash are stored as integers of 64 bits. The canonical model has their `DIGITS`."""

    def applies(self, specs: Specs) -> bool:
        return specs[0].role == "choices"

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return shape[:1]

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return pack_fields(Recoded(tensor, U8, np.asarray), 8, I64).reshape(tensor.rows)

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        numbers = Recoded(tensor.reshape(tensor.size, 1), I64, np.asarray)
        return Recoded(unpack_fields(numbers, 8), F32, np.asarray)
