"""Rounding to nearest: each block's scale just covers its range, and each weight takes the nearest level.

A grid that another tool defined gets that tool's arithmetic, so that the bits are the same.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...tensors import kernels
from ...tensors.dtypes import E4M3, F32, FLOATS, I8, U8, Array, DType
from ...tensors.measured import peak_of
from ...tensors.tensor import Recoded, Tensor
from ..grid import Grid
from ..packing.bit_fields import unpack_fields
from ..packing.ggml import BY_GRID
from ..quantized_tensor import QuantizedTensor, column_groups, from_fields
from ..schemes import NVFP4, Q4_0, Q8_0, YALM_INT4
from ..statistics import Statistics
from .quarter_steps import round_in_quarter_steps
from .strips import Strips


def nearest(
    matrix: Tensor, grid: Grid, statistics: Statistics | None = None, order: Tensor | None = None
) -> QuantizedTensor:
    """`matrix` on `grid`, lazily. With an `order`, that gives each column's group."""
    if grid.bias:
        bias = F32.type(grid.bias)
        return replace(nearest(matrix.map(lambda weights: weights - bias), replace(grid, bias=0)), grid=grid)
    if grid in (Q8_0, Q4_0, YALM_INT4):
        round = round_in_quarter_steps if grid == YALM_INT4 else _as_ggml
        return from_fields(grid, matrix.columns, Strips(matrix, partial(round, matrix, grid)).field)
    if grid.minimums is not None or (grid.signed_scales and grid in BY_GRID):
        from .encoder import Encoder
        from .trials import by_range

        encoder = Encoder(matrix, grid)
        return encoder.lazily(partial(encoder.rounded, by_range(grid)))
    if grid.has_tensor_scale and grid.zeros is None:
        peak = (statistics and statistics.shared_peak) or peak_of([matrix])
        return with_tensor_scale(matrix, grid, tensor_scale(peak, grid))
    if isinstance(grid.scales, Grid):
        wanted = nearest(matrix, replace(grid, scales=F32)).scales
        return _with_scales(matrix, grid, nearest(wanted, grid.scales))
    span, blocks = grid.rows or matrix.rows, ceil_div(matrix.columns, grid.columns or matrix.columns)
    strips = Strips(matrix, partial(_by_range, grid, order), span)
    codes = strips.field("codes", grid.codes.dtype, matrix.columns)
    zeros = None if grid.zeros is None else strips.field("zeros", U8, blocks, span)
    return QuantizedTensor(grid, codes, strips.field("scales", grid.scales, blocks, span), zeros, order=order)


def tensor_scale(peak: Tensor, grid: Grid) -> Tensor:
    """The one scale, as a matrix, that brings `peak` to the largest value of `grid`."""
    limit = grid.codes.limit
    while isinstance(grid.scales, Grid):
        grid = grid.scales
        limit *= grid.codes.limit
    return Recoded(peak.astype(F32), grid.scales, partial(_scales_for, limit, grid)).reshape(1, 1)


def with_tensor_scale(matrix: Tensor, grid: Grid, scale: Tensor) -> QuantizedTensor:
    """`matrix` on a grid that has one scale for all of it."""
    return _as_modelopt(matrix, scale) if grid == NVFP4 else _with_scales(matrix, grid, scale)


def _scales_for(limit: float, grid: Grid, peaks: Array) -> Array:
    """They are rounded up, as a smaller scale would clip the largest weight of its block."""
    assert not isinstance(grid.scales, Grid)
    wanted = np.maximum(peaks / limit, grid.least_scale)
    scales: Array = wanted.astype(grid.scales, copy=False)
    if scales is not wanted:
        kernels.bits(scales)[scales.astype(F32) < wanted] += 1
    return scales


def _by_range(grid: Grid, order: Tensor | None, weights: Array, top: int, wanted: str) -> dict[str, Array]:
    width = weights.shape[1]
    group, span = grid.columns or width, grid.rows or len(weights)
    groups = None if order is None else column_groups(order, group, ceil_div(width, group), 0, width)
    zeros = None
    if grid.zeros is None and groups is None:
        peaks = kernels.peaks(weights, group)
    else:
        low, high = (_extremes(function, weights, group, groups) for function in (np.minimum, np.maximum))
        peaks = np.maximum(high, -low)
    if grid.zeros is None:
        scales = _scales_for(grid.codes.limit, grid, _down_blocks(peaks, span))
    else:  # A zero point is never 0, which GPTQ's first format cannot store.
        highest = 2**grid.codes.bits - 1
        scales = _scales_for(1, grid, np.maximum((high - low) / highest, high / (highest - 1)))
        zeros = np.clip(np.rint(-low / scales.astype(F32)), 1, highest)
    fields = {"scales": scales} if zeros is None else {"scales": scales, "zeros": zeros}
    if wanted == "codes":
        row_scales = scales.astype(F32, copy=False).repeat(span, axis=0)[: len(weights)]
        fields["codes"] = nearest_codes(weights, grid, row_scales, zeros, groups, clips=False)
    return fields


def _down_blocks(peaks: Array, span: int) -> Array:
    return peaks if span == 1 else np.maximum.reduceat(peaks, range(0, len(peaks), span))


def _extremes(function: np.ufunc, weights: Array, group: int, groups: Array | None) -> Array:
    """The least or the greatest of 0 and each group's weights."""
    groups = np.arange(weights.shape[1]) // group if groups is None else groups
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    found = np.zeros((len(weights), ceil_div(weights.shape[1], group)), F32)
    found[:, present] = function(function.reduceat(weights[:, order].astype(F32), starts, axis=1), 0)
    return found


def nearest_codes(
    weights: Array,
    grid: Grid,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    clips: bool = True,
) -> Array:
    """The codes for the given scales and zero points of each row. Unless it `clips`, the scales cover the weights."""
    codes, group = np.empty(weights.shape, grid.codes.dtype), grid.columns or weights.shape[1]
    if not clips and zeros is None and groups is None and codes.dtype in (I8, E4M3):
        kernels.quantize(weights, group, scales, codes)
        return codes
    groups = np.arange(weights.shape[1]) // group if groups is None else groups
    quotients = weights.astype(F32) / np.where(scales == 0, 1, scales)[:, groups]
    if grid.codes.levels:
        levels = grid.codes.levels.numpy(F32)
        rising = np.argsort(levels, kind="stable")
        codes[...] = rising[np.searchsorted((levels[rising][1:] + levels[rising][:-1]) / 2, quotients)]
    elif zeros is not None:
        codes[...] = np.clip(np.rint(quotients) + zeros[:, groups], 0, 2**grid.codes.bits - 1)
    else:
        clipped = np.clip(quotients, -grid.codes.limit, grid.codes.limit)
        kernels.convert(clipped if codes.dtype in FLOATS else np.rint(clipped), codes)
    return codes


def _with_scales(matrix: Tensor, grid: Grid, scales: Tensor) -> QuantizedTensor:
    def round(weights: Array, top: int, wanted: str) -> dict[str, Array]:
        if grid.is_per_tensor:
            one_scale = np.full((len(weights), 1), scales.numpy(F32).item(), F32)
            return {"codes": nearest_codes(weights, grid, one_scale, clips=False)}
        return {"codes": nearest_codes(weights, grid, scales[top : top + len(weights)].numpy(F32))}

    return QuantizedTensor(grid, Strips(matrix, round).field("codes", grid.codes.dtype, matrix.columns), scales)


def _as_modelopt(matrix: Tensor, scale: Tensor) -> QuantizedTensor:
    """NVFP4. The kernel gives codes in pairs, as every layout stores them."""
    assert isinstance(NVFP4.scales, Grid)
    strips = Strips(matrix, partial(_nvfp4_field, scale))
    pairs, scales = strips.field("pairs", U8, matrix.columns // 2), strips.field("scales", E4M3, matrix.columns // 16)
    return QuantizedTensor(NVFP4, unpack_fields(pairs, 4), QuantizedTensor(NVFP4.scales, scales, scale))


def _nvfp4_field(scale: Tensor, weights: Array, top: int, wanted: str) -> dict[str, Array]:
    dtype: DType = U8 if wanted == "pairs" else E4M3
    found = np.empty((len(weights), weights.shape[1] // (2 if dtype == U8 else 16)), dtype)
    kernels.nvfp4(weights, scale.numpy(F32).item(), found)
    return {wanted: found}


def _as_ggml(matrix: Tensor, grid: Grid, weights: Array, top: int, wanted: str) -> dict[str, Array]:
    codes, scales, is_finite = kernels.ggml_nearest(weights, grid.codes.bits)
    if not is_finite:
        raise InputError(
            f"{matrix.label} holds a value too large for Q{grid.codes.bits}_0, whose scales are fp16. "
            "Leave out --quant, and use --dtype bf16."
        )
    return {"codes": codes, "scales": scales}
