"""Makes an algorithm on arrays lazy: it is given a strip of whole rows at a time, when those rows are read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...common.arithmetic import ceil_div
from ...tensors.dtypes import BF16, F16, F32, Array, DType
from ...tensors.scratch import scratch
from ...tensors.tensor import Tensor

Round = Callable[[Array, int, str], Mapping[str, Array]]
"""From (weights in 16 or 32 bits, their first row, a field's name) to that field, and any that were found with it."""


class _Strip(NamedTuple):
    owner: object
    rows: range
    fields: Mapping[str, Array]


class _Last(threading.local):
    """Each thread's latest strip, so that a packing which reads a strip's fields in turn has them found once."""

    strip = _Strip(None, range(0), {})


_last = _Last()


class Strips:
    __slots__ = ("_token", "matrix", "round", "unit")

    def __init__(self, matrix: Tensor, round: Round, unit: int = 1) -> None:
        """A strip has a multiple of `unit` rows."""
        self.matrix, self.round, self.unit = matrix, round, unit
        self._token = object()  # The cache must not keep a model alive.

    def field(self, name: str, dtype: DType, columns: int, span: int = 1) -> Tensor:
        """What `round` gives under `name`, with a row for each `span` rows of the matrix."""
        return _Field(self, name, dtype, columns, span)

    def starting_at(self, top: int, bottom: int, name: str) -> _Strip:
        """A strip with the field `name` that holds row `top`, and as many of those above `bottom` as are worth it."""
        if _last.strip.owner is self._token and top in _last.strip.rows and name in _last.strip.fields:
            return _last.strip
        _last.strip = _Last.strip  # So that the next one can have its memory.
        matrix, unit = self.matrix, self.unit
        top -= top % unit
        units = min(ceil_div(bottom - top, unit), strip_rows(matrix) // unit or 1)
        rows = range(top, min(top + units * unit, matrix.rows))
        with scratch((len(rows), matrix.columns), _dtype(matrix)) as weights:
            matrix.read_into(weights, top)
            _last.strip = _Strip(self._token, rows, self.round(weights, top, name))
        return _last.strip


def strip_rows(matrix: Tensor) -> int:
    """As many as make one block, with two bytes for each weight and one for its code."""
    return max(1, matrix.block_bytes // (3 * matrix.columns))


def _dtype(matrix: Tensor) -> DType:
    return matrix.dtype if matrix.dtype in (F16, BF16) else F32


def found_rows(field: Tensor, rows: range) -> Array | None:
    """Rows of integer codes as the algorithm gave them, read-only and without a copy, if they are one strip."""
    if not isinstance(field, _Field) or field.span > 1 or field.dtype.kind not in "iu":
        return None
    strip = field.strips.starting_at(rows.start, rows.stop, field.name)
    codes = strip.fields[field.name]
    codes.flags.writeable = False
    return codes if strip.rows == rows else None


class _Field(Tensor):
    unchecked = True

    def __init__(self, strips: Strips, name: str, dtype: DType, columns: int, span: int) -> None:
        matrix = strips.matrix
        leading = matrix.shape[:-1] if span == 1 else (ceil_div(matrix.rows, span),)
        super().__init__((*leading, columns), dtype, (matrix,))
        self.strips, self.name, self.span = strips, name, span

    def produce(self, row: int, column: int, out: Array) -> None:
        bottom = (row + len(out)) * self.span
        while len(out):
            strip = self.strips.starting_at(row * self.span, bottom, self.name)
            skipped = row - strip.rows.start // self.span
            found = strip.fields[self.name][skipped : skipped + len(out), column : column + out.shape[1]]
            out[: len(found)] = found
            row, out = row + len(found), out[len(found) :]
