"""Taking an adapter out of a lazy tensor again, through whatever slicing, joining and reordering came after it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .compose import Joined, concat, from_array, zeros
from .dtypes import F32
from .lowrank import ColumnsRescaled, LowRankSum, Replacement, RowsRescaled
from .reading import Readable
from .tensor import Cast, Slice, Taken, Tensor, Transposed


class Factors(NamedTuple):
    """An update is b @ a, with its scale in b."""

    b: Tensor
    a: Tensor

    @classmethod
    def zero(cls, matrix: Tensor) -> Factors:
        """Those of rank 1 that leave `matrix` as it is."""
        return cls(zeros((matrix.rows, 1), F32), zeros((1, matrix.columns), F32))


class NotLowRankError(Exception):
    """The message is a noun for what the adapter did instead."""


class Updates:
    """Remembers what it has seen, since the experts of a layer may all be slices of one tensor."""

    def __init__(self) -> None:
        self._changed: dict[Readable, bool] = {}

    def changes(self, tensor: Readable) -> bool:
        """Whether an adapter had a part in its values."""
        if tensor not in self._changed:
            own = isinstance(tensor, LowRankSum | Replacement)
            self._changed[tensor] = own or any(map(self.changes, tensor.parents))
        return self._changed[tensor]

    def factors(self, matrix: Tensor) -> Factors | None:
        """Those of all its updates, side by side. Parts that share their `a`, as q, k and v may, share its rank."""
        lefts: dict[Tensor, list[Tensor]] = {}
        for b, a in self._terms(matrix, range(matrix.rows), range(matrix.columns)):
            lefts.setdefault(a, []).append(b)
        if not lefts:
            return None
        return Factors(concat([_sum(each) for each in lefts.values()], axis=1), concat(list(lefts)))

    def base(self, tensor: Tensor) -> Tensor:
        """The tensor as it was before its updates."""
        if not self.changes(tensor):
            return tensor
        if isinstance(tensor, LowRankSum):
            return self.base(tensor.base)
        if isinstance(tensor, Cast):
            return Cast(self.base(tensor.parent), tensor.dtype)
        before = copy.copy(tensor)
        if isinstance(before, Joined):
            before.parents = before.parts = [self.base(part) for part in before.parts]
        elif isinstance(before, Slice | Taken | Transposed):
            before.parent = self.base(before.parent)
            before.parents = [before.parent]
        else:
            raise _not_low_rank(tensor)
        return before

    def _terms(self, tensor: Tensor, rows: range, columns: range) -> Iterator[Factors]:
        """The updates of a rectangle of the tensor."""
        if not (rows and columns and self.changes(tensor)):
            return
        if isinstance(tensor, LowRankSum):
            yield from self._terms(tensor.base, rows, columns)
            scale, left = tensor.scale, tensor.left[rows.start : rows.stop]
            yield Factors(left.map(lambda values: values * scale), tensor.right[:, columns.start : columns.stop])
        elif isinstance(tensor, Cast):
            yield from self._terms(tensor.parent, rows, columns)
        elif isinstance(tensor, Slice):
            yield from self._terms(tensor.parent, _shifted(rows, tensor.row), _shifted(columns, tensor.column))
        elif isinstance(tensor, Transposed):
            yield from (Factors(a.T, b.T) for b, a in self._terms(tensor.parent, columns, rows))
        elif isinstance(tensor, Taken):
            order = tensor.order[rows.start : rows.stop]
            terms = self._terms(tensor.parent, range(tensor.parent.rows), columns)
            yield from (Factors(b.take(order), a) for b, a in terms)
        elif isinstance(tensor, Joined):
            yield from self._joined_terms(tensor, rows, columns)
        else:
            raise _not_low_rank(tensor)

    def _joined_terms(self, tensor: Joined, rows: range, columns: range) -> Iterator[Factors]:
        wanted = columns if tensor.axis else rows
        for part, start, stop in zip(tensor.parts, tensor.starts, tensor.starts[1:], strict=False):
            low, high = max(start, wanted.start), min(stop, wanted.stop)
            own, margins = range(low - start, high - start), (low - wanted.start, wanted.stop - high)
            if tensor.axis:
                yield from (Factors(b, _padded(a, *margins, axis=1)) for b, a in self._terms(part, rows, own))
            else:
                yield from (Factors(_padded(b, *margins, axis=0), a) for b, a in self._terms(part, own, columns))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _padded(matrix: Tensor, before: int, after: int, axis: int) -> Tensor:
    head, tail = (zeros((matrix.rows, n) if axis else (n, matrix.columns), F32) for n in (before, after))
    return concat([part for part in (head, matrix, tail) if part.size], axis)


def _sum(matrices: list[Tensor]) -> Tensor:
    total, identity = matrices[0], from_array(np.eye(matrices[0].columns, dtype=F32))
    for matrix in matrices[1:]:
        total = LowRankSum(total, matrix, identity, 1.0)
    return total


def _not_low_rank(tensor: Tensor) -> NotLowRankError:
    if isinstance(tensor, RowsRescaled | ColumnsRescaled):
        return NotLowRankError("DoRA")
    return NotLowRankError("a whole trained tensor" if isinstance(tensor, Replacement) else "a computed tensor")
