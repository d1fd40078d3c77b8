"""Low-rank updates as lazy tensors, in fp32, so that the exporter's cast is their only rounding.

Every sum runs in a fixed order. BLAS picks its order by block shape, thread count and processor, so with it the same
adapter would not always give the same bytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from . import kernels
from .dtypes import F32, F64, Array
from .reading import Request
from .scratch import scratch
from .tensor import Tensor


class LowRankSum(Tensor):
    """base + (scale * left) @ right. A vector counts as one column."""

    unchecked = True

    def __init__(self, base: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
        if (left.rows, left.columns, right.columns) != (base.rows, right.rows, base.columns):
            raise ValueError(f"cannot add {left} @ {right} to {base}")
        super().__init__(base.shape, F32, [base], f"{base.label} with the adapter merged")
        self.base, self.left, self.right, self.scale = base, left, right, scale
        # `right` is read again for each block, so that nothing stays in memory. A block must dwarf it.
        self.block_bytes = max(self.block_bytes, min(8 * right.size * F32.itemsize, 4 << 20))

    def produce(self, row: int, column: int, out: Array) -> None:
        height, width = out.shape
        rank = self.right.rows
        self.base.read_into(out, row, column)
        with scratch((height, rank), F32) as left, scratch((rank, width), F32) as right:
            self.left.read_into(left, row)
            self.right.read_into(right, 0, column)
            with np.errstate(all="ignore"):
                left *= np.float32(self.scale)
                kernels.add_product(out, left, right)


class Replacement(Tensor):
    """A whole tensor that an adapter has in the place of the base's."""

    def __init__(self, old: Tensor, new: Tensor) -> None:
        super().__init__(new.shape, new.dtype, [old, new], new.label)
        self.new = new

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        return [Request(self.new, row, column, out)]


class _Rescaled(Tensor):
    """A matrix whose rows or columns are brought to the given lengths, as DoRA does."""

    unchecked = True

    def __init__(self, matrix: Tensor, lengths: Tensor) -> None:
        super().__init__(matrix.shape, F32, [matrix])
        self.matrix, self.lengths = matrix, lengths


class RowsRescaled(_Rescaled):
    def produce(self, row: int, column: int, out: Array) -> None:
        step = max(1, self.block_bytes // (self.columns * F32.itemsize))
        for start in range(0, len(out), step):
            part = out[start : start + step]
            lengths = self.lengths[row + start : row + start + len(part)].numpy(F32)
            with scratch((len(part), self.columns), F32) as rows, np.errstate(all="ignore"):
                self.matrix.read_into(rows, row + start)
                part[...] = rows[:, column : column + part.shape[1]]
                part *= (lengths / np.sqrt(np.square(rows, out=rows).sum(axis=1)))[:, None]


class ColumnsRescaled(_Rescaled):
    """The columns' norms take one pass over the matrix before its first block."""

    @cached_property
    def _factors(self) -> Array:
        squares = sum(np.square(block).sum(axis=0, dtype=F64) for _, block in self.matrix.blocks())
        factors: Array = (self.lengths.numpy(F32) / np.sqrt(squares)).astype(F32)
        return factors

    def produce(self, row: int, column: int, out: Array) -> None:
        self.matrix.read_into(out, row, column)
        with np.errstate(all="ignore"):
            out *= self._factors[column : column + out.shape[1]]
