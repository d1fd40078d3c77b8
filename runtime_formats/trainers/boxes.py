"""A tensor that ranks saved in boxes, which are opened only when a rectangle meets them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...common import limits
from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...tensors.dtypes import Array, DType
from ...tensors.reading import Request
from ...tensors.tensor import Tensor

Shape = tuple[int, ...]
NOT_ONE_SAVE = "A rank's file is missing, or the files are not all of one save. Copy the whole checkpoint again."
_MOST_CELLS = 16 * limits.RANKS
_NO_OWNER = -1


class Box(NamedTuple):
    corner: Shape
    shape: Shape


class Boxed(Tensor):
    """`open_box` gives the tensor of a box, by its index in `boxes`. They must tile `shape` exactly."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        boxes: Sequence[Box],
        open_box: Callable[[int], Tensor],
        label: str,
        block_bytes: int,
    ) -> None:
        super().__init__(shape, dtype, label=label)
        self.block_bytes, self._open_box = block_bytes, open_box
        if any(not len(corner) == len(sizes) == len(shape) for corner, sizes in boxes):
            raise InputError(f"{label} has a part with another number of axes. {NOT_ONE_SAVE}")
        # A vector is one column, and a scalar one cell, so that there are always rows and columns.
        extra = ((0, 0), (0, max(0, 2 - len(shape))))
        corners, sizes = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape)).transpose(1, 0, 2)
        self._extent = (*shape, 1, 1)[: max(2, len(shape))]
        self._lows = np.pad(corners, extra)
        self._highs = self._lows + np.pad(sizes, extra, constant_values=1)
        self._edges, self._owners = self._cells()
        while len(self._extent) > 2 and len(self._edges[-2]) == 2:
            self._merge_row_axes()

    def _merge_row_axes(self) -> None:
        """Join the rows' axis, which no box cuts, to the one before it. A convolution has millions of tiny matrices."""
        *leading, outer, inner, columns = self._extent
        self._extent = (*leading, outer * inner, columns)
        self._lows, self._highs = (np.delete(ends, -2, axis=1) for ends in (self._lows, self._highs))
        self._lows[:, -2] *= inner
        self._highs[:, -2] *= inner
        self._edges[-3:-1] = [[edge * inner for edge in self._edges[-3]]]
        self._owners = self._owners.squeeze(-2)

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        height, stack = self._extent[-2], self._extent[:-2]
        for top in range(row - row % height, row + len(out), height):
            begin = max(top, row)
            leading = map(int, np.unravel_index(top // height, stack)) if stack else ()
            yield from self._in_one_matrix([*leading, begin - top, column], out[begin - row : top + height - row])

    def _in_one_matrix(self, start: list[int], out: Array) -> Iterator[Request]:
        """`start` has an index for every axis."""
        *leading, row, column = start
        stop = [*(index + 1 for index in leading), row + out.shape[0], column + out.shape[1]]
        cells = (
            slice(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last))
            for edges, first, last in zip(self._edges, start, stop, strict=True)
        )
        for index in dict.fromkeys(self._owners[tuple(cells)].ravel().tolist()):
            low, high = self._lows[index].tolist(), self._highs[index].tolist()
            first, last = list(map(max, low, start)), list(map(min, high, stop))
            own_row = 0
            for axis in range(len(low) - 1):
                own_row = own_row * (high[axis] - low[axis]) + first[axis] - low[axis]
            part = out[first[-2] - row : last[-2] - row, first[-1] - column : last[-1] - column]
            yield Request(self._open_box(index), own_row, first[-1] - low[-1], part)

    def _cells(self) -> tuple[list[list[int]], Array]:
        """The boxes' edges along each axis cut the tensor into cells. Each must lie in one box, which is its owner."""
        filled = np.flatnonzero((self._lows < self._highs).all(axis=1))
        lows, highs = self._lows[filled], self._highs[filled]
        if (highs > self._extent).any():
            raise InputError(f"{self.label} has a part outside its shape, {list(self.shape)}. {NOT_ONE_SAVE}")
        edges = [np.unique(np.r_[0, size, lows[:, axis], highs[:, axis]]) for axis, size in enumerate(self._extent)]
        counts = [len(each) - 1 for each in edges]
        limits.within(f"The number of pieces of {self.label.removeprefix('Tensor ')}", math.prod(counts), _MOST_CELLS)
        first, last = (
            np.transpose([np.searchsorted(each, ends[:, axis]) for axis, each in enumerate(edges)])
            for ends in (lows, highs)
        )

        def fault(what: str, cell: Array) -> InputError:
            place = [int(each[index]) for each, index in zip(edges, cell, strict=True)][: len(self.shape)]
            return InputError(f"{self.label} was saved in boxes that {what} at {place}. {NOT_ONE_SAVE}")

        owners = np.full(counts, _NO_OWNER, np.int32)
        for index, start, stop in zip(filled.tolist(), first.tolist(), last.tolist(), strict=True):
            owners[tuple(map(slice, start, stop))] = index
        owned = np.bincount(owners[owners != _NO_OWNER], minlength=len(self._lows))[filled]
        for box in np.flatnonzero(owned != (last - first).prod(axis=1)):  # A later box took some of its cells.
            own = owners[tuple(map(slice, first[box], last[box]))]
            raise fault("overlap", np.argwhere(own != filled[box])[0] + first[box])
        if (owners == _NO_OWNER).any():
            raise fault("leave a gap", np.argwhere(owners == _NO_OWNER)[0])
        return [each.tolist() for each in edges], owners


class EqualShares(Tensor):
    """A flat tensor that is dealt out to `ranks` ranks. Its padding is all at the end, so it only has to be left off.

    `open_share` gives a rank's share, and `like` has their dtype.
    """

    def __init__(self, size: int, ranks: int, like: Tensor, open_share: Callable[[int], Tensor]) -> None:
        super().__init__((size,), like.dtype, label=like.label)
        self.block_bytes, self._share, self._open_share = like.block_bytes, ceil_div(size, ranks), open_share

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        for start in range(row - row % self._share, row + len(out), self._share):
            begin, share = max(start, row), self._open_share(start // self._share)
            yield Request(share, begin - start, 0, out[begin - row : start + self._share - row])


def from_parts(parts: Sequence[tuple[Shape, Tensor]], shape: Shape, label: str) -> Tensor:
    """The tensor of parts that are open already, each with its corner."""
    tensors = [tensor for _, tensor in parts]
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise InputError(f"{label} has parts of several dtypes. {NOT_ONE_SAVE}")
    boxes = [Box(corner, tensor.shape) for corner, tensor in parts]
    return Boxed(shape, tensors[0].dtype, boxes, tensors.__getitem__, label, tensors[0].block_bytes)


def as_shape(value: object) -> Shape:
    """Sizes or offsets from a file. Raises ValueError, which `reading` reports."""
    if not isinstance(value, tuple | list) or len(value) > 16:
        raise ValueError(value)
    if not all(type(size) is int and 0 <= size < 2**48 for size in value):
        raise ValueError(value)
    return tuple(value)
