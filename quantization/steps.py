"""How far rounding to nearest can have moved each value of a quantised tensor."""

from __future__ import annotations

import copy
from functools import partial

import ml_dtypes
import numpy as np

from ..tensors.compose import Joined, full, zeros
from ..tensors.dtypes import F32, Array
from ..tensors.tensor import Cast, Recoded, Reshaped, Slice, Taken, Tensor, Transposed
from .grid import Codes, Grid
from .quantized_tensor import QuantizedTensor

_LEAST_HALF = 2.0**-24


def rounding_step(tensor: Tensor) -> Tensor | None:
    """For each element, the gap between its neighbours on the grid. Rounding moved it by at most half.

    `tensor` may be sliced, joined, transposed and reordered quantised tensors. None if it holds no such tensor.
    """
    if isinstance(tensor, QuantizedTensor):
        return _ByBlockPeak(tensor) if tensor.grid.signed_scales else _by_scale(tensor)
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
    if grid.signed_scales:
        return 1.0  # The steps already go by each block's own peak.
    if grid.codes.levels:
        return 0.22
    return 2.0 ** (1 - grid.codes.bits) if grid.codes.bits < 4 else 1 / 13


def _by_scale(tensor: QuantizedTensor) -> Tensor:
    grid, codes = tensor.grid, tensor.grid.codes
    gaps = full(tensor.shape, 1, F32) if codes.is_integer else Recoded(tensor.codes, F32, partial(_gaps, codes))
    of_floats = Grid(Codes(F32, 32), grid.rows, grid.columns)
    steps = QuantizedTensor(of_floats, gaps, tensor.scales.map(np.abs), order=tensor.order)
    if grid.is_per_tensor or not (scale := tensor.tensor_scale):
        return steps
    # A subnormal e4m3 scale may be too small by 2^-10, which clips a weight of six times the scale.
    return steps.map(partial(np.maximum, 2 * 6 * 2.0**-10 * abs(scale.numpy(F32).item())))


def _gaps(codes: Codes, block: Array) -> Array:
    """For each code, the larger distance to the next level below or above."""
    if codes.levels:
        distinct, places = np.unique(codes.levels.numpy(F32), return_inverse=True)
        gaps = np.pad(np.diff(distinct), 1)
        return np.take(np.maximum(gaps[:-1], gaps[1:])[places], block, mode="clip")
    info = ml_dtypes.finfo(codes.dtype)
    exponents = np.frexp(np.maximum(np.abs(block.astype(F32)), float(info.smallest_normal)))[1] - 1
    return np.asarray(np.ldexp(F32.type(info.eps), exponents))


class _ByBlockPeak(Tensor):
    """For ggml's types. It goes by a block's peak and not by its scale, so an inflated scale cannot hide an error."""

    def __init__(self, tensor: QuantizedTensor) -> None:
        super().__init__(tensor.shape, F32, [tensor])
        self.tensor = tensor

    def produce(self, row: int, column: int, out: Array) -> None:
        sizes, bits = np.empty((len(out), self.columns), F32), self.tensor.grid.codes.bits
        self.tensor.read_into(sizes, row)
        blocks = np.abs(sizes, out=sizes).reshape(-1, self.tensor.group)
        to_peak = min(2 ** (bits - 1), 127)
        step = blocks.max(axis=1, keepdims=True) / to_peak
        # Below 8 bits, the codes reach one step further to one side than to the other, where values are cut off.
        may_be_cut = blocks > (to_peak - 1.5) * step if bits < 8 else False
        blocks[...] = step * (1 + 2.0**-9) * (1 + may_be_cut) + to_peak * _LEAST_HALF
        out[...] = sizes[:, column : column + out.shape[1]]
