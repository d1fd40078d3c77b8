"""Rounding other values into the form of an existing quantised matrix: its codes, its groups and its scales' dtype.

This is how a merged adapter gets back into its base's scheme. The scales and zero points are chosen anew.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from ..common.arithmetic import ceil_div
from . import kernels
from .dtypes import F32, FLOATS, U8, Array, DType, largest
from .packing import Recoded
from .quantize import LEAST_SHARED_SCALE, to_nvfp4
from .quantized import Parts, column_groups
from .tensor import Tensor


def round_like(like: Parts, matrix: Tensor, peak: Tensor) -> Parts:
    """`peak` is the largest magnitude in all the matrices that share a scale, where one scale covers a matrix."""
    if like.global_scales:
        return to_nvfp4(matrix, peak)
    if like.scales.size == 1 and not like.zeros:
        scale = Recoded(peak, like.scales.dtype, lambda value: _rounded_up(value / _limit(like), like.scales.dtype))
        like = replace(like, scales=scale.reshape(1, 1))
    else:
        zeros = like.zeros and _Grid(like, matrix, "zeros")
        like = replace(like, scales=_Grid(like, matrix, "scales"), zeros=zeros)
    return replace(like, codes=nearest_codes(like, matrix))


def nearest_codes(grid: Parts, matrix: Tensor) -> Tensor:
    """The codes that come nearest to `matrix` with the scales and zero points of `grid`."""
    return _Codes(grid, matrix)


def _limit(like: Parts) -> float:
    """The code that the largest magnitude of a symmetric group gets."""
    if like.levels:
        return float(np.abs(like.levels.numpy(F32)).max())
    return largest(like.codes.dtype) if like.codes.dtype in FLOATS else float(2 ** (like.bits - 1) - 1)


def _rounded_up(scales: Array, dtype: DType) -> Array:
    """A scale that was rounded down would clip the largest weight of its group."""
    wanted = np.maximum(scales, LEAST_SHARED_SCALE)
    rounded: Array = wanted.astype(dtype)
    kernels.bits(rounded)[rounded.astype(F32) < wanted] += 1
    return rounded


class _Grid(Tensor):
    def __init__(self, like: Parts, matrix: Tensor, part: Literal["scales", "zeros"]) -> None:
        super().__init__(like.scales.shape, like.scales.dtype if part == "scales" else U8, [matrix])
        self.like, self.matrix, self.part = like, matrix, part

    def produce(self, row: int, column: int, out: Array) -> None:
        unit = self.like.block_rows
        step = ceil_div(self.block_bytes, unit * self.matrix.columns * F32.itemsize)
        for start in range(0, len(out), step):
            target = out[start : start + step]
            weights = self.matrix[(row + start) * unit : (row + start + len(target)) * unit].numpy(F32)
            target[...] = self._choose(weights)[:, column : column + out.shape[1]]

    def _choose(self, weights: Array) -> Array:
        like, dtype = self.like, self.like.scales.dtype
        low, high = self._extremes(weights, np.minimum), self._extremes(weights, np.maximum)
        if not like.zeros:
            return _rounded_up(np.maximum(high, -low) / _limit(like), dtype)
        # A zero point is never 0, which GPTQ's first format cannot store.
        top = 2**like.bits - 1
        scales = _rounded_up(np.maximum((high - low) / top, high / (top - 1)), dtype)
        return scales if self.part == "scales" else np.clip(np.rint(-low / scales.astype(F32)), 1, top)

    def _extremes(self, weights: Array, function: np.ufunc) -> Array:
        """The least or the greatest of 0 and each block's weights."""
        groups = column_groups(self.like, 0, self.matrix.columns)
        order = np.argsort(groups, kind="stable")
        present, starts = np.unique(groups[order], return_index=True)
        found = np.zeros((len(weights), self.columns), F32)
        found[:, present] = function(function.reduceat(weights[:, order], starts, axis=1), 0)
        return np.asarray(function.reduceat(found, range(0, len(found), self.like.block_rows)))


class _Codes(Tensor):
    def __init__(self, grid: Parts, matrix: Tensor) -> None:
        super().__init__(matrix.shape, grid.codes.dtype, [matrix, grid.scales])
        self.grid, self.matrix = grid, matrix

    def produce(self, row: int, column: int, out: Array) -> None:
        grid, rows, right = self.grid, slice(row, row + len(out)), column + out.shape[1]
        groups = column_groups(grid, column, right)
        scales = grid.row_scales[rows].numpy(F32)[:, groups]
        quotients = self.matrix[rows, column:right].numpy(F32) / np.where(scales == 0, 1, scales)
        if grid.levels:
            levels = grid.levels.numpy(F32)
            order = np.argsort(levels, kind="stable")
            out[...] = order[np.searchsorted((levels[order][1:] + levels[order][:-1]) / 2, quotients)]
        elif grid.zeros:
            out[...] = np.clip(np.rint(quotients) + grid.zeros[rows].numpy(F32)[:, groups], 0, 2**grid.bits - 1)
        else:
            clipped = np.clip(quotients, -_limit(grid), _limit(grid))
            kernels.convert(clipped if self.dtype in FLOATS else np.rint(clipped), out)
