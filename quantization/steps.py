"""The steps between a grid's values, which bound how far rounding can have moved a weight."""

from __future__ import annotations

import copy
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..tensors.compose import Joined, full, zeros
from ..tensors.dtypes import E8M0, F32, I8, Array
from ..tensors.tensor import Cast, Recoded, Reshaped, Slice, Taken, Tensor, Transposed
from .grid import FP4, Codes, Grid
from .quantized_tensor import QuantizedTensor


class Spacing(NamedTuple):
    """Neighbouring levels lie `precision` times their power of two apart, and at least `least_step`."""

    least_step: float
    precision: float
    span: float
    """A group's extent over this is the scale of nearest rounding."""


def spacing(grid: Grid) -> Spacing:
    """A table of levels is taken to have its widest gap everywhere, with a span that keeps its mean step."""
    codes = grid.codes
    if codes == FP4:  # A scale that is a power of two may be twice the one that is wanted.
        return Spacing(0.5, 0.5, codes.limit * (1 if grid.scales == E8M0 else 2))
    if codes.levels:
        gaps = np.diff(np.unique(codes.levels.numpy(F32)))
        return Spacing(float(gaps.max()), 0, float(gaps.max()) * len(gaps))
    if not codes.is_integer:
        info = ml_dtypes.finfo(codes.dtype)
        return Spacing(float(info.smallest_subnormal), float(info.eps), 2 * codes.limit)
    if grid.zeros is not None or grid.minimums is not None:
        return Spacing(1, 0, 2**codes.bits - 1)
    return Spacing(1, 0, 2 * codes.limit)


def least_told(grid: Grid) -> float:
    """What a weight may lose because scales cannot be smaller or finer. A tensor scale above them multiplies it."""
    codes, scales = grid.codes, grid.scales
    limit = 2 ** (codes.bits - (codes.dtype == I8)) if codes.is_integer else codes.limit
    if isinstance(scales, Grid) and scales.has_tensor_scale:
        return limit * spacing(scales).least_step / 2
    if isinstance(scales, Grid):
        return limit * least_told(scales)
    finest = float(ml_dtypes.finfo(scales).smallest_subnormal)
    return limit * finest / 2 + spacing(grid).least_step * grid.least_scale / 2


def rounding_step(tensor: Tensor) -> Tensor | None:
    """For each element, the gap between its neighbours on the grid. Rounding moved it by at most half.

    `tensor` may be sliced, joined, transposed and reordered quantised tensors. None if it holds no such tensor.
    """
    if isinstance(tensor, QuantizedTensor):
        return _by_scale(tensor)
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


def coarsest(grid: Grid) -> float:
    """As a share of a row's peak, the most that rounding moves a value: by default a little over half an int4 step."""
    if grid.codes.levels:
        return 0.22
    return 2.0 ** (1 - grid.codes.bits) if grid.codes.bits < 4 else 1 / 13


def _by_scale(tensor: QuantizedTensor) -> Tensor:
    grid, codes = tensor.grid, tensor.grid.codes
    gaps = full(tensor.shape, 1, F32) if codes.is_integer else Recoded(tensor.codes, F32, partial(_gaps, codes))
    of_floats = Grid(Codes(F32, 32), grid.rows, grid.columns)
    return QuantizedTensor(of_floats, gaps, tensor.scales.map(np.abs), order=tensor.order)


def _gaps(codes: Codes, block: Array) -> Array:
    """For each code, the larger distance to the next level below or above."""
    if codes.levels:
        distinct, places = np.unique(codes.levels.numpy(F32), return_inverse=True)
        gaps = np.pad(np.diff(distinct), 1)
        return np.take(np.maximum(gaps[:-1], gaps[1:])[places], block, mode="clip")
    info = ml_dtypes.finfo(codes.dtype)
    exponents = np.frexp(np.maximum(np.abs(block.astype(F32)), float(info.smallest_normal)))[1] - 1
    return np.asarray(np.ldexp(F32.type(info.eps), exponents))
