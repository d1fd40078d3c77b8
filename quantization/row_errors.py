"""How far each row of dequantised weights lies from its source, measured against what rounding explains."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..tensors import kernels
from ..tensors.dtypes import F32, Array

_in_c = getattr(kernels.native, "row_errors", None)
_LANES = 8
_MEAN_POWER = 0.72
"""The power of two below a number is this share of it, on average."""
_LEAST_SCALE = 2.0**-100


class Tolerance(NamedTuple):
    """tensors/native/row_errors.c takes these fields in this order."""

    least_step: float
    precision: float
    """Neighbouring levels lie `precision` times their power of two apart, and at least `least_step`."""
    steps: float
    """How many steps a weight may move: a half, if it takes the nearest level."""
    share: float
    """It may move by this share of its size besides."""
    lost: float
    """And by this much, which is below what the least scale can tell."""
    clipped_share: float
    """Of its group's peak: how much further it may move if it lies beyond all of the group's stored values."""
    span: float
    """The levels over which nearest rounding spreads a group. At 0, the stored scale is taken for its scale."""
    has_offset: bool
    """Whether it spreads the group's range over them, and not twice its peak."""


class RowErrors(NamedTuple):
    """Each has a value for each row."""

    excess: Array
    """The most by which a weight moved further than it may. It is 0 if none did."""
    squared_error: Array
    unclipped_squared_error: Array
    """Without the clipping that is allowed."""
    nearest_squared_error: Array
    """What nearest rounding is expected to leave: a twelfth of each step's square."""
    squared_norm: Array
    """That of the source."""


def row_errors(
    stored: Array, source: Array, scales: Array, clipped: Array, group: int, tolerance: Tolerance, in_c: bool = True
) -> RowErrors:
    """All are fp32 matrices. `scales` has a size for each `group` of columns, and `clipped` one more allowance for
    the clipped weights of each row."""
    if _in_c and in_c and group % _LANES == 0 and stored.shape[1] % _LANES == 0:
        found = np.empty((len(RowErrors._fields), len(stored)), F32)
        _in_c(stored, source, scales, clipped, found, group, tolerance)
        return RowErrors(*found)
    errors = np.abs(stored - source)
    by_rounding, by_clipping = allowances(stored, source, scales, clipped, group, tolerance)
    excess = (errors - by_rounding - by_clipping).max(axis=1, initial=0)
    if tolerance.span:
        low, high = _extremes(source, group)
        extent = high.clip(min=0) - low.clip(max=0) if tolerance.has_offset else 2 * np.maximum(high, -low)
        scales = extent / tolerance.span
    steps = _by_column(scales, group, source) * tolerance.least_step
    steps = np.maximum(steps, np.abs(source) * (tolerance.precision * _MEAN_POWER))
    sums = map(_sum_of_squares, (errors, errors - by_clipping, steps * 12**-0.5, source))
    return RowErrors(excess, *sums)


def allowances(
    stored: Array, source: Array, scales: Array, clipped: Array, group: int, tolerance: Tolerance
) -> tuple[Array, Array]:
    """How far each weight may have moved by rounding, and how much further by clipping."""
    sizes, scales = np.abs(source), _by_column(scales, group, source)
    gaps = F32.type(tolerance.least_step)
    if tolerance.precision:
        gaps = np.maximum(power_of_two_below(sizes / scales.clip(min=_LEAST_SCALE)) * tolerance.precision, gaps)
    low, high = (_by_column(each, group, source) for each in _extremes(stored, group))
    beyond = np.maximum(source - high, low - source).clip(min=0)
    most_clipped = _by_column(_extremes(sizes, group)[1], group, source) * tolerance.clipped_share + clipped
    rounded = gaps * scales * tolerance.steps + sizes * tolerance.share + tolerance.lost
    return rounded, np.minimum(beyond, most_clipped)


def power_of_two_below(sizes: Array) -> Array:
    """For fp32. A power of two gives itself."""
    return (sizes.view(np.uint32) & np.uint32(0x7F800000)).view(F32)


def _extremes(values: Array, group: int) -> tuple[Array, Array]:
    if group == 1:
        return values, values
    starts = range(0, values.shape[1], group)
    return np.minimum.reduceat(values, starts, axis=1), np.maximum.reduceat(values, starts, axis=1)


def _by_column(by_group: Array, group: int, like: Array) -> Array:
    return by_group if group == 1 else by_group.repeat(group, axis=1)[:, : like.shape[1]]


def _sum_of_squares(values: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", values, values))
