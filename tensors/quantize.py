"""Lazy tensors that round a matrix to a few bits and scales, and that multiply them out again.

Quantise a whole matrix, then slice and join the results: a row's scale covers all of its columns, and the rows of the
scales follow those of the values. Neither result keeps any state, so each reads the source for itself.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from ..common.arithmetic import ceil_div
from . import kernels
from .compose import Joined, zeros
from .dtypes import BF16, E4M3, F16, F32, FLOATS, I8, U8, Array, DType
from .scratch import scratch
from .tensor import Cast, Reshaped, Slice, Taken, Tensor, Transposed

Scheme = Literal["int8", "int4", "fp8"]


class _Grid(NamedTuple):
    dtype: DType
    limit: int
    """What the largest magnitude of a group becomes."""
    least_scale: float
    """Keeps a group of zeros from a division by zero."""


_GRIDS = {
    "int8": _Grid(I8, 127, 2.0**-126),
    "int4": _Grid(I8, 7, 2.0**-126),
    "fp8": _Grid(E4M3, 448, 1 / (448 * 512)),  # TensorRT-LLM's floor
}


def quantize(matrix: Tensor, scheme: Scheme, group: int | None = None) -> tuple[Tensor, Tensor]:
    """Return (values, scales), whose product is nearest to `matrix`.

    The values are I8 or e4m3, in the matrix's shape; `pack_int4` halves those of int4. The scales are fp32: [out] with
    no `group`, else [out, ceil(in / group)].
    """
    scales = _Scales(matrix, _GRIDS[scheme], group or matrix.columns)
    return _Values(scales), scales if group else scales.reshape(matrix.rows)


class _Scales(Tensor):
    unchecked = True

    def __init__(self, matrix: Tensor, grid: _Grid, group: int) -> None:
        super().__init__((*matrix.shape[:-1], ceil_div(matrix.columns, group)), F32, [matrix])
        self.matrix, self.grid, self.group = matrix, grid, group

    def produce(self, row: int, column: int, out: Array) -> None:
        for rows, _, scales in self.blocks_with_scales(row, len(out), column, column + out.shape[1]):
            out[rows] = scales

    def blocks_with_scales(self, row: int, height: int, first: int, stop: int) -> Iterator[tuple[slice, Array, Array]]:
        """Read the groups from `first` to `stop` of some rows. Yield (which of those rows, weights, scales)."""
        matrix, left = self.matrix, first * self.group
        dtype = matrix.dtype if matrix.dtype in (F16, BF16) else F32
        width = min(stop * self.group, matrix.columns) - left
        step = min(height, max(1, matrix.block_bytes // (width * dtype.itemsize)))
        with scratch((step, width), dtype) as buffer:
            for start in range(0, height, step):
                block = buffer[: height - start]
                matrix.read_into(block, row + start, left)
                scales = np.maximum(kernels.peaks(block, self.group) / self.grid.limit, self.grid.least_scale)
                yield slice(start, start + step), block, scales


class _Values(Tensor):
    def __init__(self, scales: _Scales) -> None:
        super().__init__(scales.matrix.shape, scales.grid.dtype, [scales.matrix])
        self.scales = scales

    def produce(self, row: int, column: int, out: Array) -> None:
        group, width = self.scales.group, out.shape[1]
        first, skipped = divmod(column, group)
        for rows, block, scales in self.scales.blocks_with_scales(
            row, len(out), first, ceil_div(column + width, group)
        ):
            if block.shape[1] == width:
                kernels.quantize(block, group, scales, out[rows])
                continue
            with scratch(block.shape, self.dtype) as whole_groups:
                kernels.quantize(block, group, scales, whole_groups)
                out[rows] = whole_groups[:, skipped : skipped + width]


class _Packed(Tensor):
    def __init__(self, values: Tensor) -> None:
        super().__init__((values.rows // 2, values.columns), I8, [values])
        self.values = values

    def produce(self, row: int, column: int, out: Array) -> None:
        with scratch((2 * len(out), out.shape[1]), I8) as values:
            self.values.read_into(values, 2 * row, column)
            values[::2] &= 15
            np.multiply(values[1::2], 16, out=out)
            out |= values[::2]


def pack_int4(values: Tensor) -> Tensor:
    """I8 [out / 2, in], with row 2r in the low nibbles of row r and row 2r + 1 in the high ones."""
    if len(values.shape) != 2 or values.rows % 2:
        raise ValueError(f"cannot pair the rows of {values}")
    return _Packed(values)


class _Unpacked(Tensor):
    def __init__(self, packed: Tensor) -> None:
        super().__init__((2 * packed.rows, packed.columns), I8, [packed])
        self.packed = packed

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(row, 2)
        with scratch(((skipped + len(out) + 1) // 2, 2, out.shape[1]), I8) as pairs:
            self.packed.read_into(pairs[:, 1], first, column)
            np.multiply(pairs[:, 1].view(U8), 16, out=pairs[:, 0].view(U8))
            np.right_shift(pairs.reshape(-1, out.shape[1])[skipped : skipped + len(out)], 4, out=out)


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    return _Unpacked(packed)


class Quantized(Tensor):
    """Weights that are multiplied out from a few bits."""

    def steps(self) -> Tensor:
        """For each element, the gap between its neighbours on the grid."""
        raise NotImplementedError


class _Dequantized(Quantized):
    unchecked = True

    def __init__(self, values: Tensor, scales: Tensor, group: int, rows: int) -> None:
        super().__init__(values.shape, F32, [values, scales])
        self.values, self.scales, self.group, self.block_rows = values, scales, group, rows

    def steps(self) -> Tensor:
        return _Dequantized(_gaps(self.values), self.scales.map(np.abs), self.group, self.block_rows)

    def produce(self, row: int, column: int, out: Array) -> None:
        self.values.read_into(out, row, column)
        height, width = out.shape
        (top, above), (left, before) = divmod(row, self.block_rows), divmod(column, self.group)
        scales = np.empty((ceil_div(above + height, self.block_rows), ceil_div(before + width, self.group)), F32)
        self.scales.read_into(scales, top, left)
        scales = scales[np.arange(above, above + height) // self.block_rows]
        if scales.shape[1] > 1:
            scales = scales.repeat(self.group, axis=1)[:, before : before + width]
        with np.errstate(over="ignore"):
            out *= scales


def dequantize(values: Tensor, scales: Tensor, group: int | None = None, rows: int = 1) -> Tensor:
    """values * scales in fp32. One scale covers `group` columns, or all of them, of `rows` rows.

    The scales may have any shape that holds their grid in row-major order; the caller checks their number.
    """
    group = group or values.columns
    return _Dequantized(
        values, scales.reshape(ceil_div(values.rows, rows), ceil_div(values.columns, group)), group, rows
    )


def rounding_step(tensor: Tensor) -> Tensor | None:
    """For each element, the gap between its neighbours on the quantisation grid. Rounding moved it by at most half.

    `tensor` may be sliced, joined, transposed and reordered `Quantized` tensors. None if it holds none.
    """
    if isinstance(tensor, Quantized):
        return tensor.steps()
    step = copy.copy(tensor)
    step.dtype = F32
    if isinstance(step, Joined):
        parts = [rounding_step(part) for part in step.parts]
        step.parts = [new or zeros(old.shape, F32) for new, old in zip(parts, step.parts, strict=True)]
        return step if any(parts) else None
    if isinstance(step, Slice | Reshaped | Taken | Transposed | Cast) and (parent := rounding_step(step.parent)):
        step.parent = parent
        return step
    return None


def _gaps(values: Tensor) -> Tensor:
    """The distance from each stored value to the next larger in magnitude."""
    if values.dtype not in FLOATS:
        return values.map(np.ones_like)
    info = ml_dtypes.finfo(values.dtype)
    least = float(info.smallest_normal)
    return values.map(lambda x: np.ldexp(float(info.eps), np.frexp(np.maximum(np.abs(x), least))[1] - 1))
