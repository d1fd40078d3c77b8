"""The sets of numbers that codes, scales and offsets come from, in one form that is quick to round to."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...tensors.dtypes import E8M0, F32, I8, Array, DType
from ..grid import FP4, Codes

HUGE = 2.0**100
"""Bounds the types of wide range, so that rounding to them can neither overflow nor meet a subnormal."""


class Numbers(NamedTuple):
    """Those from `low` to `high`, at steps of `precision` times their power of two, but at least `least_step`."""

    precision: float
    least_step: float
    low: float
    high: float

    def snap(self, values: Array) -> Array:
        """The nearest to each fp32 value. Adding a large number and taking it away again drops the low bits."""
        values = values.clip(self.low, self.high)
        step: Array | float = self.least_step
        if self.precision:
            powers = (values.view(np.int32) & 0x7F800000).view(np.float32)
            step = (powers * self.precision).clip(min=step)
        large = step * 1.5 * 2**23
        return (values + large) - large


ONE = Numbers(0, 1, 1, 1)
FINE = Numbers(2.0**-20, 1 / HUGE, -HUGE, HUGE)
"""Nearly all of fp32."""


def of_dtype(dtype: DType) -> Numbers:
    if dtype == F32:
        return FINE
    info = ml_dtypes.finfo(dtype)
    high = min(float(info.max), HUGE)
    low = 1 / HUGE if dtype == E8M0 else -high
    return Numbers(2.0**-info.nmant, max(float(info.smallest_subnormal), 1 / HUGE), low, high)


def of_codes(codes: Codes) -> Numbers:
    """For a table of levels other than e2m1's, only the ends are right."""
    if codes == FP4:
        return Numbers(0.5, 0.5, -6, 6)
    if codes.levels:
        levels = codes.levels.numpy(F32)
        return Numbers(0, 1, float(levels.min()), float(levels.max()))
    if not codes.is_integer:
        return of_dtype(codes.dtype)
    low = -(2 ** (codes.bits - 1)) if codes.dtype == I8 else 0
    return Numbers(0, 1, low, low + 2**codes.bits - 1)
