"""Lazy tensors that round a matrix to a few bits and scales.

Quantise a whole matrix, then slice and join the results: a row's scale covers all of its columns, and the rows of the
scales follow those of the values. Neither result keeps any state, so each reads the source for itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from ..common.arithmetic import ceil_div
from . import kernels
from .dtypes import BF16, E4M3, F16, F32, FLOATS, I8, U8, Array, DType
from .packing import pack_int4, unpack_fields, unpack_int4
from .quantized import E2M1, Parts, Quantized
from .quantized_views import rounding_step
from .reading import Request
from .scratch import scratch
from .tensor import Tensor

__all__ = ["dequantize", "pack_int4", "quantize", "rounding_step", "unpack_int4"]

FP8_LIMIT = 448
NVFP4_LIMIT = 6 * FP8_LIMIT
"""The largest code times the largest scale of a group."""
LEAST_SHARED_SCALE = 2.0**-60
"""Keeps a block or a matrix of zeros from a division by zero. The product of two such scales is still normal."""


class _Grid(NamedTuple):
    dtype: DType
    limit: int
    """What the largest magnitude of a group becomes."""
    least_scale: float
    """Keeps a group of zeros from a division by zero."""


_GRIDS = {
    "int8": _Grid(I8, 127, 2.0**-126),
    "int4": _Grid(I8, 7, 2.0**-126),
    "fp8": _Grid(E4M3, FP8_LIMIT, 1 / (448 * 512)),  # TensorRT-LLM's floor
}


def quantize(matrix: Tensor, scheme: Literal["int8", "int4", "fp8"], group: int | None = None) -> tuple[Tensor, Tensor]:
    """Return (values, scales), whose product is nearest to `matrix`.

    The values are I8 or e4m3, in the matrix's shape; `pack_int4` halves those of int4. The scales are fp32: [out] with
    no `group`, else [out, ceil(in / group)].
    """
    scales = _Scales(matrix, _GRIDS[scheme], group or matrix.columns)
    return _Values(scales), scales if group else scales.reshape(matrix.rows)


def to_fp8_blocks(matrix: Tensor, rows: int = 128, columns: int = 128) -> Parts:
    scales = _Scales(matrix, _Grid(E4M3, FP8_LIMIT, LEAST_SHARED_SCALE), columns, rows)
    return Parts("fp8-block", _Values(scales), scales, columns, rows)


def to_fp8_static(matrix: Tensor, peak: Tensor) -> Parts:
    """`peak` is the largest magnitude in all the matrices that share the scale."""
    scale = scale_for(peak, FP8_LIMIT)
    return Parts("fp8-static", _Fp8Values(matrix, scale), scale.reshape(1, 1), matrix.columns, matrix.rows)


def to_nvfp4(matrix: Tensor, peak: Tensor) -> Parts:
    """As `to_fp8_static`. The columns must be a multiple of 16."""
    scale = scale_for(peak, NVFP4_LIMIT)
    packed, scales = _Nvfp4(matrix, scale, U8), _Nvfp4(matrix, scale, E4M3)
    return Parts("nvfp4", unpack_fields(packed, 4), scales, 16, bits=4, levels=E2M1, global_scales=(scale,))


def scale_for(peak: Tensor, limit: int) -> Tensor:
    """The scale that brings `peak` to `limit`."""
    return peak.map(lambda largest: np.maximum(largest / limit, LEAST_SHARED_SCALE))


def dequantize(values: Tensor, scales: Tensor, group: int | None = None, rows: int = 1) -> Tensor:
    """int8 or fp8 values * scales in fp32. One scale covers `group` columns, or all of them, of `rows` rows.

    The scales may have any shape that holds their grid in row-major order; the caller checks their number.
    """
    group = group or values.columns
    grid = scales.reshape(ceil_div(values.rows, rows), ceil_div(values.columns, group))
    scheme = fp8_scheme(grid, rows) if values.dtype in FLOATS else "int8"
    return Quantized(Parts(scheme, values, grid, group, rows))


def fp8_scheme(scales: Tensor, block_rows: int) -> str:
    if scales.size == 1:
        return "fp8-static"
    return "fp8" if (block_rows, scales.columns) == (1, 1) else "fp8-block"


def _read_rows(matrix: Tensor, rows: range, left: int, right: int, unit: int = 1) -> Iterator[tuple[int, Array]]:
    """Yield (first row, weights) in blocks of a multiple of `unit` rows, in a dtype that the kernels take."""
    dtype = matrix.dtype if matrix.dtype in (F16, BF16) else F32
    step = min(len(rows), unit * max(1, matrix.block_bytes // (unit * (right - left) * dtype.itemsize)))
    with scratch((step, right - left), dtype) as buffer:
        for start in rows[::step]:
            block = buffer[: rows.stop - start]
            matrix.read_into(block, start, left)
            yield start, block


class _Scales(Tensor):
    unchecked = True

    def __init__(self, matrix: Tensor, grid: _Grid, group: int, block_rows: int = 1) -> None:
        leading = matrix.shape[:-1] if block_rows == 1 else (ceil_div(matrix.rows, block_rows),)
        super().__init__((*leading, ceil_div(matrix.columns, group)), F32, [matrix])
        self.matrix, self.grid, self.group, self.block_rows = matrix, grid, group, block_rows

    def produce(self, row: int, column: int, out: Array) -> None:
        for top, _, scales in self.blocks_with_scales(row, row + len(out), column, column + out.shape[1]):
            out[top // self.block_rows - row :][: len(scales)] = scales

    def blocks_with_scales(self, top: int, bottom: int, first: int, stop: int) -> Iterator[tuple[int, Array, Array]]:
        """Read the weights under a rectangle of scales. Yield (their first row, weights, scales)."""
        matrix, unit = self.matrix, self.block_rows
        rows = range(top * unit, min(bottom * unit, matrix.rows))
        for start, block in _read_rows(matrix, rows, first * self.group, min(stop * self.group, matrix.columns), unit):
            peaks = kernels.peaks(block, self.group)
            if unit > 1:
                peaks = np.maximum.reduceat(peaks, range(0, len(block), unit))
            yield start, block, np.maximum(peaks / self.grid.limit, self.grid.least_scale)


class _Values(Tensor):
    def __init__(self, scales: _Scales) -> None:
        super().__init__(scales.matrix.shape, scales.grid.dtype, [scales.matrix])
        self.scales = scales

    def route(self, row: int, column: int, out: Array) -> Iterable[Request] | None:
        """A tall block is read whole, so a request must not first be cut at rows that lie within blocks."""
        if self.scales.block_rows == 1 or out.dtype != self.dtype:
            return None
        self.produce(row, column, out)
        return ()

    def produce(self, row: int, column: int, out: Array) -> None:
        group, unit, (height, width) = self.scales.group, self.scales.block_rows, out.shape
        first, skipped = divmod(column, group)
        under = (row // unit, ceil_div(row + height, unit), first, ceil_div(column + width, group))
        for start, block, scales in self.scales.blocks_with_scales(*under):
            wanted = slice(max(0, row - start), min(len(block), row + height - start))
            block, scales = block[wanted], scales.repeat(unit, axis=0)[wanted]
            target = out[max(0, start - row) :][: len(block)]
            if block.shape[1] == width:
                kernels.quantize(block, group, scales, target)
                continue
            with scratch(block.shape, self.dtype) as whole_groups:
                kernels.quantize(block, group, scales, whole_groups)
                target[...] = whole_groups[:, skipped : skipped + width]


class _Fp8Values(Tensor):
    def __init__(self, matrix: Tensor, scale: Tensor) -> None:
        super().__init__(matrix.shape, E4M3, [matrix, scale])
        self.matrix, self.scale = matrix, scale

    def produce(self, row: int, column: int, out: Array) -> None:
        scales, width = np.full((len(out), 1), self.scale.numpy(F32).item(), F32), out.shape[1]
        for start, block in _read_rows(self.matrix, range(row, row + len(out)), column, column + width):
            kernels.quantize(block, width, scales[: len(block)], out[start - row :][: len(block)])


class _Nvfp4(Tensor):
    """As U8, the codes in pairs. As e4m3, the scales of their groups."""

    def __init__(self, matrix: Tensor, scale: Tensor, dtype: DType) -> None:
        self.per_group = 8 if dtype == U8 else 1
        super().__init__((matrix.rows, matrix.columns // 16 * self.per_group), dtype, [matrix, scale])
        self.matrix, self.scale = matrix, scale

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(column, self.per_group)
        stop, scale = ceil_div(column + out.shape[1], self.per_group), self.scale.numpy(F32).item()
        for start, block in _read_rows(self.matrix, range(row, row + len(out)), 16 * first, 16 * stop):
            with scratch((len(block), (stop - first) * self.per_group), self.dtype) as whole_groups:
                kernels.nvfp4(block, scale, whole_groups)
                out[start - row :][: len(block)] = whole_groups[:, skipped : skipped + out.shape[1]]
