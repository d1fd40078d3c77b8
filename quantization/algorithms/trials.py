"""What a grid's groups are searched with: its sets of numbers, and the trials that pay on it."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from ...tensors.dtypes import BF16, E8M0, F32, FLOATS, DType
from ..grid import FP4, INT8, Grid
from ..schemes import YALM_INT4
from .groups import GroupSearch, Offset
from .number_sets import ONE, Numbers, of_codes, of_dtype

_SYMMETRIC_TRIALS = 16
_OFFSET_TRIALS = 32
_PLASTIC = 1.324718
"""The number that does in two dimensions what the golden ratio does in one."""
_YALM_SCALES = Numbers(2.0**-5, 2.0**-31, 2.0**-26, 63)
_QUARTER_STEPS = Numbers(0, 0.25, 0, 15.25)


@functools.lru_cache(64)
def by_range(grid: Grid) -> GroupSearch:
    """One trial, whose scale just covers the group's range."""
    codes = of_codes(grid.codes)
    if grid.codes == INT8:  # Some kernels negate such codes, which -128 does not survive.
        codes = codes._replace(low=-127)
    plain = GroupSearch(codes, _scales(grid), ((codes.low, codes.high),), is_signed=grid.signed_scales)
    if grid.codes.levels and grid.codes != FP4:
        return replace(plain, table=tuple(grid.codes.levels.numpy(F32).tolist()))
    if grid.minimums is not None:
        return replace(plain, offset=Offset.MINIMUM, offsets=_stored(grid.minimums))
    if grid.zeros is not None:  # GPTQ's first format cannot store a zero point of 0.
        zeros = _QUARTER_STEPS if grid == YALM_INT4 else codes._replace(low=1)
        return replace(plain, offset=Offset.ZERO_POINT, offsets=zeros)
    return plain


@functools.lru_cache(64)
def searching(grid: Grid) -> GroupSearch:
    """The first trial is that of `by_range`. Twice as many would lower the error by about a hundredth."""
    plain = by_range(grid)
    low, high = plain.trials[0]
    if plain.offset:
        trials = [(low - below, high + above) for below, above in _overshoots(high)]
    else:
        trials = [(low * reach, high * reach) for reach in _reaches(grid)]
    if plain.table:  # Its two sides differ, so the scale's other sign gives other levels.
        trials += [(top, bottom) for bottom, top in trials]
    return replace(plain, trials=tuple(trials), refits=True, polishes=1)


def with_given_scales(search: GroupSearch) -> GroupSearch:
    """Each group's scale is its unit."""
    return replace(search, scales=ONE, trials=search.trials[:1], refits=False, polishes=0)


def _reaches(grid: Grid) -> list[float]:
    """How far towards the last level a group's extreme goes. Beyond 1 it is clipped."""
    if grid.scales == E8M0:
        return [1, 0.5, 2]
    if grid.codes == FP4:  # It takes in four-over-six, and every other level for the extreme from 3 up.
        least, most = 0.45, 1.45
    elif grid.codes.dtype in FLOATS:  # Their levels repeat in each power of two.
        least, most = 0.52, 1.0
    else:
        least, most = 0.78, 1 + min(0.45, 6 / 2**grid.codes.bits)
    return [1, *np.geomspace(least, most, _SYMMETRIC_TRIALS - 1).tolist()]


def _overshoots(high: float) -> list[tuple[float, float]]:
    """By how many steps the least and the greatest weight pass the ends. The pairs cover a square evenly."""
    least, most = max(-1.2, -high / 12 - 0.4), 1.4
    spread = (0.5 + np.arange(_OFFSET_TRIALS - 1)[:, None] / [_PLASTIC, _PLASTIC**2]) % 1
    return [(0, 0), *(least + (most - least) * spread).tolist()]


def _scales(grid: Grid) -> Numbers:
    if grid == YALM_INT4:
        return _YALM_SCALES
    # Kernels for 4 bits cast fp32 scales to the type of their activations, which must not move them.
    numbers = _stored(BF16 if grid.scales == F32 and grid.codes.bits < 8 else grid.scales)
    if grid.signed_scales or numbers.low >= 0:
        return numbers
    return numbers._replace(low=max(numbers.least_step, grid.least_scale))


def _stored(kind: DType | Grid) -> Numbers:
    return of_codes(kind.codes) if isinstance(kind, Grid) else of_dtype(kind)
