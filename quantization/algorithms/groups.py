"""The search for a group's scale and offset, on which both `--rounding search` and GPTQ stand.

Each *trial* names the levels that a group's least and greatest weight should reach. That gives a scale and an offset,
and with them every weight's level. Least squares then refit the two to those levels, and they are rounded to numbers
that the grid can store. The least error wins, with each column's counted by its importance. A *polish* is one more
trial, which starts from the best so far.

With *feedback*, each column makes up for the errors of those before it in the group, as in GPTQ. So every trial is
judged by the error that it would really leave in the layer's output.

tensors/native/search_lanes.h does the same sums in the same order, and gives the same bits far sooner.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...tensors import kernels
from ...tensors.dtypes import F32, Array
from .number_sets import HUGE, ONE, Numbers

_search_in_c = getattr(kernels.native, "search", None)
_MOST_GROWTH = 0.25
"""The share by which a refit may move a scale, so that one very important column cannot wreck its group."""


class Offset(enum.IntEnum):
    NONE = 0
    MINIMUM = 1
    ZERO_POINT = 2
    """Its unit is the group's scale."""


class Found(NamedTuple):
    """A weight is its level times the scale, less the offset. Each of those two is a code times a unit."""

    levels: Array
    scale_codes: Array
    offset_codes: Array


@dataclass(frozen=True)
class GroupSearch:
    codes: Numbers
    scales: Numbers
    trials: tuple[tuple[float, float], ...]
    table: tuple[float, ...] = ()
    """Sixteen rising levels, in the place of `codes`."""
    offsets: Numbers = ONE
    offset: Offset = Offset.NONE
    is_signed: bool = False
    """Whether the weight of the largest size goes to the bottom, whatever its sign."""
    refits: bool = False
    polishes: int = 0

    def __call__(
        self, weights: Array, importance: Array, units: Array, feedback: Array | None = None, lanes: int = 16
    ) -> Found:
        """Round fp32 `weights`, [groups, size]. The groups take the rows of `importance` in turn, over and over.

        `units` is [2, groups], for scales and offsets. `feedback[k, j]` is the share of column j's error that column k
        takes on. `lanes` bounds the width of the vectors that C may use. With none, numpy does the work.
        """
        if not (_search_in_c and lanes):
            with np.errstate(all="ignore"):
                return _InArrays(self, weights, importance, units, feedback).search()
        levels = np.empty(weights.shape, F32)
        found = np.empty((2, len(weights)), F32)
        if feedback is None:
            feedback = levels[:0]
        tables = np.array(self.trials, F32), np.array(self.table, F32).reshape(-1, 16)
        arrays = map(np.ascontiguousarray, (weights, importance, feedback, *tables, units))
        settings = self.offset, self.is_signed, self.refits, self.polishes
        _search_in_c(lanes, *arrays, levels, found, self.codes, self.scales, self.offsets, *settings)
        return Found(levels, found[0], found[1])

    def values(self, found: Found, units: Array) -> Array:
        """The weights that `found` stands for."""
        scales = found.scale_codes * units[0]
        values: Array = found.levels * scales[:, None]
        if self.offset:
            values -= (found.offset_codes * (scales if self.offset == Offset.ZERO_POINT else units[1]))[:, None]
        return values


class _Choice(NamedTuple):
    """Each is [trials, groups]."""

    scale_code: Array
    offset_code: Array
    scale: Array
    offset: Array


class _Sums(NamedTuple):
    """Sums over a group of importance times two factors. The *rest* is what a weight's level misses it by."""

    error: Array
    rest_levels: Array
    levels_levels: Array
    rest_ones: Array
    levels_ones: Array


class _InArrays:
    """All trials of all groups at once, a column at a time."""

    def __init__(
        self, job: GroupSearch, weights: Array, importance: Array, units: Array, feedback: Array | None
    ) -> None:
        self.job = job
        self.units = units
        self.feedback = feedback
        self.table = np.array(job.table, F32)
        self.low = np.amin(weights, 1).clip(max=0)
        self.high = np.amax(weights, 1).clip(min=0)
        columns = np.ascontiguousarray(weights.T)
        self.importance = np.tile(importance.T, (1, len(weights) // len(importance)))
        self.targets = self._with_carries(columns)
        self.ones = self._with_carries(np.ones_like(columns[:, :1]))
        self.ones_ones: Any = sum(worth * one * one for worth, one in zip(self.importance, self.ones, strict=True))

    def search(self) -> Found:
        job = self.job
        start = self._first_guesses()
        tried = self._tried(start)
        for _ in range(job.polishes):
            best = self._best(tried)
            tried = np.concatenate([best, self._tried(_Choice(*best[1:5]))], axis=1)
        best = self._best(tried)
        final = _Choice(*best[1:5])
        levels, _ = self._round(final if self.feedback is None else _Choice(*best[5:]))
        return Found(levels[:, 0].T, final.scale_code[0], final.offset_code[0])

    def _tried(self, start: _Choice) -> Array:
        """A stack of the error, the choice that leaves it, and the choice that gave the levels."""
        _, sums = self._round(start)
        error, choice = self._refit(start, sums) if self.job.refits else (sums.error, start)
        tried: Array = np.stack([error, *choice, *start])
        return tried

    def _best(self, tried: Array) -> Array:
        best = np.nan_to_num(tried[0], nan=np.inf).argmin(0)
        return tried[:, best, np.arange(len(best))][:, None]

    def _first_guesses(self) -> _Choice:
        job = self.job
        bottom, top = np.array(job.trials, F32).T[:, :, None]
        if job.offset:
            choice = self._with_scale((self.high - self.low) * (1 / (top - bottom)))
            return self._with_offset(choice, (choice.scale * (bottom + top) - (self.low + self.high)) * 0.5)
        is_flipped = (self.high > -self.low) & job.is_signed
        by_bottom = np.where(is_flipped, self.high, self.low) * (1 / bottom)
        by_top = np.where(is_flipped, self.low, self.high) * (1 / top)
        return self._with_scale(np.where(abs(by_bottom) >= abs(by_top), by_bottom, by_top))

    def _round(self, choice: _Choice) -> tuple[Array, _Sums]:
        steps = self._inverse(choice.scale)
        levels = np.empty((len(self.targets), *steps.shape), F32)
        sums = np.zeros((len(_Sums._fields), *steps.shape), F32)
        for column, (importance, one) in enumerate(zip(self.importance, self.ones, strict=True)):
            target = self.targets[column] + choice.offset * one
            carry = self._carried(levels, column)
            levels[column] = self._level_of(target * steps - carry)
            level = levels[column] + carry
            rest = target - choice.scale * level
            weighted_rest = importance * rest
            weighted_level = importance * level
            sums[0] += weighted_rest * rest
            sums[1] += weighted_rest * level
            sums[2] += weighted_level * level
            if self.job.offset:
                sums[3] += weighted_rest * one
                sums[4] += weighted_level * one
        return levels, _Sums(*sums)

    def _refit(self, start: _Choice, sums: _Sums) -> tuple[Array, _Choice]:
        """The error that is left by the scale and offset that fit the same levels best, and those two."""
        per_one = self._inverse(self.ones_ones)
        mean_level = sums.levels_ones * per_one
        spread = sums.levels_levels - mean_level * sums.levels_ones
        wanted = (sums.rest_levels - mean_level * sums.rest_ones) * self._inverse(spread)
        wanted = wanted.clip(-_MOST_GROWTH * abs(start.scale), _MOST_GROWTH * abs(start.scale))
        choice = self._with_scale(start.scale + np.where(spread > sums.levels_levels * 1e-5, wanted, 0))
        growth = choice.scale - start.scale
        if self.job.offset:
            choice = self._with_offset(choice, start.offset + (growth * mean_level - sums.rest_ones * per_one))
        shift = choice.offset - start.offset
        change = growth * (growth * sums.levels_levels - 2 * sums.rest_levels)
        change += shift * (shift * self.ones_ones + 2 * (sums.rest_ones - growth * sums.levels_ones))
        picked = (np.where(change < 0, new, old) for new, old in zip(choice, start, strict=True))
        return sums.error + np.where(change < 0, change, 0), _Choice(*picked)

    def _with_scale(self, wanted: Array) -> _Choice:
        code = self.job.scales.snap(wanted * self._inverse(self.units[0]))
        zeros = np.zeros_like(code)
        return _Choice(code, zeros, code * self.units[0], zeros)

    def _with_offset(self, choice: _Choice, wanted: Array) -> _Choice:
        unit = choice.scale if self.job.offset == Offset.ZERO_POINT else self.units[1]
        code = self.job.offsets.snap(wanted * self._inverse(unit))
        return choice._replace(offset_code=code, offset=code * unit)

    def _level_of(self, steps: Array) -> Array:
        if not self.job.table:
            return self.job.codes.snap(steps)
        places: Array = np.searchsorted((self.table[:-1] + self.table[1:]) * 0.5, steps)
        return self.table[places]

    def _with_carries(self, columns: Array) -> Sequence[Array]:
        return [own + self._carried(columns, column) for column, own in enumerate(columns)]

    def _carried(self, values: Array, column: int) -> Array | int:
        """What the columns before `column` pass on to it. BLAS sums in an order of its own, unlike C."""
        if self.feedback is None or not column:
            return 0
        return (self.feedback[column, :column] @ values[:column].reshape(column, -1)).reshape(values.shape[1:])

    def _inverse(self, values: Array) -> Array:
        inverses: Array = np.where(abs(values) > 1 / HUGE, 1 / values, 0)
        return inverses
