"""Taking out of a view the steps that undo each other, as those of a reader and an exporter often do."""

from __future__ import annotations

from itertools import pairwise

from .compose import Joined
from .tensor import Slice, Tensor, Transposed


def shortened(view: Tensor) -> Tensor:
    """The same rows, with outer slices, joins and transpositions resolved where they cancel. A stack may be flat."""
    if isinstance(view, Transposed) and isinstance(inner := shortened(view.parent), Transposed):
        return shortened(inner.parent)
    if isinstance(view, Slice):
        return _shortened_slice(view)
    if isinstance(view, Joined) and view.axis:
        parts = [part for part in map(shortened, view.parts) if isinstance(part, Slice)]
        if len(parts) == len(view.parts) and all(_are_side_by_side(*pair) for pair in pairwise(parts)):
            return Slice(parts[0].parent, parts[0].row, parts[0].column, view.shape)
    return view


def _shortened_slice(view: Slice) -> Tensor:
    parent, row, column = shortened(view.parent), view.row, view.column
    if (view.rows, view.columns) == (parent.rows, parent.columns):
        return parent
    if isinstance(parent, Slice):
        return shortened(Slice(parent.parent, parent.row + row, parent.column + column, view.shape))
    if isinstance(parent, Joined):
        for part, start in zip(parent.parts, parent.starts, strict=False):
            top, left = (row, column - start) if parent.axis else (row - start, column)
            if 0 <= top <= part.rows - view.rows and 0 <= left <= part.columns - view.columns:
                return shortened(Slice(part, top, left, view.shape))
    return Slice(parent, row, column, view.shape)


def _are_side_by_side(left: Slice, right: Slice) -> bool:
    return (left.parent, left.row, left.column + left.columns) == (right.parent, right.row, right.column)
