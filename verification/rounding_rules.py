"""What each method of rounding can have done to a quantised matrix, and whether the stored one stays within that."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..quantization.grid import Grid
from ..quantization.quantized_tensor import QuantizedTensor, quantized_under, read_rows
from ..quantization.row_errors import RowErrors, Tolerance, allowances, row_errors
from ..quantization.steps import coarsest, least_told, rounding_step, spacing
from ..quantization.views import as_quantized
from ..tensors import kernels
from ..tensors.dtypes import F32, Array
from ..tensors.measured import peak_of
from ..tensors.tensor import Tensor

TIMES_NEAREST = 2.5
"""Of the root mean square error. A sound matrix has up to 1.1 times that of nearest rounding after a search, and 2.2
times after GPTQ. A zero point that is off by one gives 3.6."""
_QUANTIZING_SLACK = 2.0**-9
"""Other tools divide by the scale in 16 bits."""
_FINEST = 2.0**-27
"""Half the least step of fp8, whose scales have a floor."""
_SHARED_SCALE_FLOOR = 2.0**-14
"""Of a matrix's peak. Where rows share a scale, with other matrices too, smaller values than this may be lost."""


@dataclass(frozen=True)
class Rule:
    name: str
    """The method's, for messages."""
    steps: float | None
    """How many steps a weight may move, unless it is clipped. None if weights need not take the nearest level."""
    clipped_share: float = 0
    """How much of its group's peak a weight may lose by clipping."""
    row_times_nearest: float = TIMES_NEAREST
    """Bounds a row's error, clipping aside: one outlier in a column that matters little can outweigh a whole row."""
    matrix_times_nearest: float = TIMES_NEAREST


NEAREST = Rule("rounding", steps=0.5)
SEARCH = Rule("a search for scales", steps=0.6, clipped_share=0.8)
"""It chooses scales and offsets freely, and then the nearest codes. Some tools round the scale after that."""
WEIGHTED = replace(SEARCH, clipped_share=1)
"""llama-quantize's with an importance matrix, which may give up a whole group for one column."""
REFITTED = replace(WEIGHTED, steps=None)
"""The same for Q4_0 to Q5_1, where it fits the scale to the codes and does not choose them again."""
GPTQ = Rule("GPTQ", steps=None, row_times_nearest=16)
"""Each weight makes up for others, so that a sound row has up to 11 times the error."""
CHECKSUMMED = replace(GPTQ, row_times_nearest=math.inf, matrix_times_nearest=8)
"""The checksum shows any changed value. The bounds need only show rows that were moved, and GPTQ gone astray."""
RULES = {"nearest": NEAREST, "search": SEARCH, "gptq": GPTQ}


class WrongValue(NamedTuple):
    row: int
    column: int
    allowed: float


class WrongRow(NamedTuple):
    row: int
    times_nearest: float


class Judge:
    """Holds a quantised matrix to a rule, a block of rows at a time."""

    def __init__(self, stored: Tensor, source: Tensor, rule: Rule) -> None:
        self.rule = rule
        self._source = source
        pieces = list(quantized_under([stored]))
        self._grids = {piece.grid for piece in pieces}
        grid = pieces[0].grid
        in_groups = as_quantized(stored)
        if in_groups and not in_groups.order and not in_groups.input_factors:
            self._scales, self._group = in_groups.row_scales, in_groups.group
            least_step, precision, span = spacing(grid)
        else:  # Its groups do not lie along its rows, so each weight has a step of its own.
            self._scales, self._group = rounding_step(stored) or stored, 1
            least_step, precision, span = 1, 0, 0
        if grid.rows != 1 or grid.columns != self._group:  # Its scale may follow weights that are not in this group.
            span = 0
        self._judges_sums = rule is not NEAREST or (grid.signed_scales and span > 0)
        self._tolerance = Tolerance(
            least_step,
            precision,
            steps=rule.steps or 0,
            share=_QUANTIZING_SLACK + float(ml_dtypes.finfo(stored.dtype).eps) / 2,
            lost=max(map(_lost, pieces)),
            clipped_share=max(rule.clipped_share, *map(_lopsidedness, self._grids)),
            span=span,
            has_offset=grid.zeros is not None or grid.minimums is not None,
        )
        self._sums = np.zeros(len(RowErrors._fields))

    def fault_in(self, stored: Array, source: Array, top: int) -> WrongValue | WrongRow | None:
        """The first among the fp32 rows from `top` on. Its row counts from there."""
        peaks = kernels.peaks(source, source.shape[1])
        if self._group == 1:
            peaks[...] = self._peak
        scales = self._capped_scales(range(top, top + len(source)), peaks)
        clipped = peaks * self._clipped_row_share
        found = row_errors(stored, source, scales, clipped, self._group, self._tolerance)
        self._sums += np.sum(found, axis=1, dtype=float)
        if self.rule.steps and found.excess.any():
            row = int(np.flatnonzero(found.excess)[0])
            rows = slice(row, row + 1)
            parts = allowances(stored[rows], source[rows], scales[rows], clipped[rows], self._group, self._tolerance)
            allowed = np.add(*parts)[0]
            over = np.abs(stored[row] - source[row]) - allowed
            column = int((over > 0).argmax() if over.max() > 0 else over.argmax())
            return WrongValue(row, column, float(allowed[column]))
        if not self._judges_sums:
            return None
        times = self._times_nearest(found.squared_error, found, source.shape[1])
        unclipped = self._times_nearest(found.unclipped_squared_error, found, source.shape[1])
        is_no_better_than_zeros = (found.squared_error >= found.squared_norm) & (times > TIMES_NEAREST)
        for row in np.flatnonzero((unclipped > self.rule.row_times_nearest) | is_no_better_than_zeros)[:1]:
            return WrongRow(int(row), float(times[row]))
        return None

    def too_far(self) -> float | None:
        """After the last rows: the whole matrix's error as a multiple of nearest rounding's, if that is too much."""
        sums = RowErrors(*self._sums)
        times = float(self._times_nearest(sums.squared_error, sums, self._source.size))
        return times if self._judges_sums and times > self.rule.matrix_times_nearest else None

    def _times_nearest(self, squared_error: Array, found: RowErrors, count: int) -> Array:
        excused = np.sqrt(found.squared_norm) * self._tolerance.share + self._tolerance.lost * math.sqrt(count)
        error = np.maximum(np.sqrt(squared_error) - excused, 0)
        return np.asarray(error / np.maximum(np.sqrt(found.nearest_squared_error), _FINEST))

    def _capped_scales(self, rows: range, peaks: Array) -> Array:
        """Cap the tolerance by the row's peak, so that an inflated scale cannot hide an error."""
        scales = read_rows(self._scales, rows)
        np.abs(scales, out=scales)
        if self.rule is not NEAREST and self._tolerance.span:  # A search may inflate one, and the row's error tells.
            return scales
        most_moved = max(map(coarsest, self._grids)) * (1 if self.rule is NEAREST else 2)
        per_half_step = 2 / self._tolerance.least_step
        caps = (peaks * most_moved + _FINEST) * per_half_step
        if (scales > caps).any() and any(grid.shares_across_rows for grid in self._grids):
            caps += self._peak * _SHARED_SCALE_FLOOR * per_half_step
        return np.asarray(np.minimum(scales, caps, out=scales))

    @functools.cached_property
    def _peak(self) -> float:
        """It takes a pass over the source, so it is found only for a row that needs it."""
        return peak_of([self._source]).value()

    @functools.cached_property
    def _clipped_row_share(self) -> float:
        """Of a row's peak. A scale that is an integer in turn may be rounded down, as far as to 0."""
        nested = [grid.scales.codes for grid in self._grids if isinstance(grid.scales, Grid)]
        share = max((2.0 ** (1 - codes.bits) for codes in nested if codes.is_integer), default=0)
        return share + (self._tolerance.clipped_share if self._group == 1 else 0)


def _lopsidedness(grid: Grid) -> float:
    """Signed codes reach one step further to one side than to the other, where even nearest rounding clips."""
    return 2.0**-grid.codes.bits if grid.signed_scales and grid.codes.bits < 8 else 0


def _lost(piece: QuantizedTensor) -> float:
    scale = None if piece.grid.is_per_tensor else piece.tensor_scale
    return least_told(piece.grid) * (abs(scale.numpy(F32).item()) if scale else 1)
