"""What lies between a matrix's rows and the search of its groups: the scales above theirs, and the stored fields."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...tensors import kernels
from ...tensors.dtypes import F16, F32, U8, Array, DType
from ...tensors.tensor import Tensor
from ..grid import Codes, Grid
from ..quantized_tensor import QuantizedTensor, from_fields, read_rows
from .groups import Found, GroupSearch
from .number_sets import FINE, of_codes, of_dtype
from .strips import Strips
from .trials import by_range

_WEIGHTS_AT_ONCE = 1 << 18

Fields = dict[str, Array]
"""By the names of `from_fields`, with a row for each row of weights."""


class Encoder:
    """A matrix on its way to a grid. Any range of its rows can be rounded alone."""

    def __init__(self, matrix: Tensor, grid: Grid, shared: QuantizedTensor | None = None) -> None:
        """A grid whose rows share scales takes those of `shared`, which is the matrix rounded to nearest."""
        self.matrix = matrix
        self.grid = grid
        self.shared = shared
        self.size = grid.columns or matrix.columns
        self.count = ceil_div(matrix.columns, self.size)
        """A row has `count` groups of `size` columns. The last may be shorter."""
        self.run_rows = _WEIGHTS_AT_ONCE // matrix.columns or 1

    @property
    def fields(self) -> list[tuple[str, DType, int]]:
        """The name, dtype and columns of each that rounding gives."""
        found = []

        def note(name: str, dtype: DType, columns: int) -> Tensor:
            found.append((name, dtype, columns))
            return Tensor((*self.matrix.shape[:-1], columns), dtype)

        self.tensor(note)
        return found

    def tensor(self, field: Callable[[str, DType, int], Tensor]) -> QuantizedTensor:
        """The quantised matrix, given where its fields are."""
        grid, shared = self.grid, self.shared
        if shared is None:
            return from_fields(grid, self.matrix.columns, field)
        scales = shared.scales
        if isinstance(scales, QuantizedTensor):
            scales = replace(scales, codes=field("scales.codes", scales.codes.dtype, self.count))
        return replace(shared, codes=field("codes", grid.codes.dtype, self.matrix.columns), scales=scales)

    def grouped(self, rows: Array) -> Array:
        """As fp32 [groups, size], with zeros to fill up each row's last group."""
        whole = np.zeros((len(rows), self.count * self.size), F32)
        kernels.convert(rows, whole[:, : rows.shape[1]])
        return whole.reshape(-1, self.size)

    def units(self, groups: Array, rows: range) -> Array:
        """[2, rows, count]: what the codes of each group's scale and offset are multiplied by."""
        units = np.ones((2, len(rows), self.count), F32)
        if self.shared and (scale := self.shared.tensor_scale):
            units[0] = scale.numpy(F32).item()
        elif self.shared:
            units[0] = read_rows(self.shared.row_scales, rows)
        elif isinstance(self.grid.scales, Grid):
            free = replace(by_range(self.grid), scales=FINE, offsets=FINE)
            wanted = free(groups, np.ones((1, self.size), F32), units.reshape(2, -1))
            units[0].flat = _block_units(wanted.scale_codes, self.grid.scales)
            if isinstance(self.grid.minimums, Grid):
                units[1].flat = _block_units(wanted.offset_codes, self.grid.minimums)
            self._require_below(units, of_dtype(F16).high)
        return units

    def encode(self, found: Found, units: Array) -> Fields:
        """`found` has a row for each row of weights."""
        grid = self.grid
        fields = {"codes": _codes_of(found.levels[:, : self.matrix.columns], grid.codes)}
        parts = {"scales": (grid.scales, found.scale_codes, units[0])} if grid.rows == 1 else {}
        if grid.minimums is not None:
            parts["minimums"] = grid.minimums, found.offset_codes, units[1]
        if grid.zeros is not None:
            parts["zeros"] = grid.zeros, found.offset_codes, units[1]
        for name, (kind, codes, unit) in parts.items():
            if isinstance(kind, Grid):
                fields[f"{name}.codes"] = _codes_of(codes, kind.codes)
                if not self.shared:
                    fields[f"{name}.scales"] = _cast(unit[:, :: kind.columns], F16)
                continue
            if name != "zeros":
                self._require_below(codes, by_range(grid).scales.high)
            fields[name] = _cast(codes, kind)
        return fields

    def rounded(self, search: GroupSearch, weights: Array, rows: range, importance: Array | None = None) -> Fields:
        """Some rows, with no feedback. `importance` is one row."""
        groups = self.grouped(weights)
        units = self.units(groups, rows)
        worth = np.ones_like(groups[:1]) if importance is None else self.grouped(importance)
        found = search(groups, worth, units.reshape(2, -1))
        return self.encode(Found(*(each.reshape(len(rows), -1) for each in found)), units)

    def lazily(self, round: Callable[[Array, range], Fields]) -> QuantizedTensor:
        """The quantised matrix. Its rows go to `round` when they are read, in runs that fit the processor's cache."""
        return self.tensor(Strips(self.matrix, functools.partial(self._in_runs, round)).field)

    def _in_runs(self, round: Callable[[Array, range], Fields], weights: Array, top: int, wanted: str) -> Fields:
        """A run ends at a multiple of `run_rows`, or with a matrix of a stack."""
        bottom = top + len(weights)
        ends = {top, bottom}
        for step in (self.run_rows, self.matrix.shape[-2]):
            ends.update(range(top + -top % step, bottom, step))
        runs = itertools.pairwise(sorted(ends))
        pieces = [round(weights[start - top : stop - top], range(start, stop)) for start, stop in runs]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def _require_below(self, scales: Array, limit: float) -> None:
        if np.abs(scales).max() >= limit:
            raise InputError(
                f"{self.matrix.label or 'A matrix'} holds a value too large for the scales of this --quant, which "
                f"end at {limit:g}. Leave out --quant, and use --dtype bf16."
            )


def _block_units(wanted: Array, grid: Grid) -> Array:
    """For each scale, the unit that gives the largest of its block the last code."""
    codes, blocks = of_codes(grid.codes), wanted.reshape(-1, grid.columns or 1)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)[:, 0]
    units = extremes / F32.type(codes.low or codes.high)
    halves = of_dtype(F16)
    away_from_zero = np.sign(units) * F32.type(halves.least_step / 2)
    return np.asarray(halves.snap(units + away_from_zero)).repeat(blocks.shape[1])


def _codes_of(levels: Array, codes: Codes) -> Array:
    if codes.levels:
        return np.take(_by_doubled_level(codes), (levels * 2).astype(np.int16))
    return _cast(levels, codes.dtype)


@functools.cache
def _by_doubled_level(codes: Codes) -> Array:
    """Negative ones count from the end. Of e2m1's two zeros, the positive one is taken."""
    assert codes.levels
    table = np.zeros(512, U8)
    for code, level in reversed(list(enumerate(codes.levels.numpy(F32)))):
        table[int(level * 2)] = code
    return table


def _cast(values: Array, dtype: DType) -> Array:
    found = np.empty(values.shape, dtype)
    kernels.convert(np.ascontiguousarray(values), found)
    return found
