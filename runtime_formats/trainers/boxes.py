"""A tensor that ranks saved in boxes, which are opened only when a rectangle meets them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...common import limits
from ...common.errors import InputError
from ...tensors.dtypes import Array, DType
from ...tensors.reading import Request
from ...tensors.tensor import Tensor

Shape = tuple[int, ...]
NOT_ONE_SAVE = "A rank's file is missing, or the files are not all of one save. Copy the whole checkpoint again."
_MOST_CELLS = 64 * limits.RANKS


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
        if any(not len(box.corner) == len(box.shape) == len(shape) for box in boxes):
            raise InputError(f"{label} has a part with another number of axes. {NOT_ONE_SAVE}")
        # A vector is one column, and a scalar one cell, so that there are always rows and columns.
        extra = ((0, 0), (0, max(0, 2 - len(shape))))
        corners, sizes = (np.array([box[side] for box in boxes], np.int64) for side in (0, 1))
        self._lows = np.pad(corners.reshape(len(boxes), len(shape)), extra)
        self._highs = self._lows + np.pad(sizes.reshape(len(boxes), len(shape)), extra, constant_values=1)
        self._extent = (*shape, 1, 1)[: max(2, len(shape))]
        self._check_tiling()

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        height = self._extent[-2]
        for top in range(row - row % height, row + len(out), height):
            begin = max(top, row)
            leading = np.unravel_index(top // height, self._extent[:-2])
            yield from self._in_one_matrix(leading, begin - top, column, out[begin - row : top + height - row])

    def _in_one_matrix(self, leading: Sequence[np.intp], row: int, column: int, out: Array) -> Iterator[Request]:
        """`leading` picks a matrix of the stack, and `row` counts within it."""
        low = np.array([*leading, row, column])
        starts = np.maximum(self._lows, low)
        stops = np.minimum(self._highs, low + np.array([*(1 for _ in leading), *out.shape]))
        for index in np.flatnonzero((starts < stops).all(axis=1)).tolist():
            corner, start, stop = self._lows[index], starts[index], stops[index]
            *place, left = start - corner
            top = np.ravel_multi_index(place, (self._highs[index] - corner)[:-1])
            part = out[start[-2] - row : stop[-2] - row, start[-1] - column : stop[-1] - column]
            yield Request(self._open_box(index), int(top), int(left), part)

    def _check_tiling(self) -> None:
        """The boxes' edges cut the tensor into cells, each of which must lie in exactly one box."""
        filled = (self._lows < self._highs).all(axis=1)
        lows, highs = self._lows[filled], self._highs[filled]
        if (highs > self._extent).any():
            raise InputError(f"{self.label} has a part outside its shape, {list(self.shape)}. {NOT_ONE_SAVE}")
        edges = [np.unique([0, size, *lows[:, axis], *highs[:, axis]]) for axis, size in enumerate(self._extent)]
        cells = [len(each) - 1 for each in edges]
        limits.within(f"The number of pieces of {self.label.removeprefix('Tensor ')}", math.prod(cells), _MOST_CELLS)
        first, last = (
            np.transpose([np.searchsorted(each, ends[:, axis]) for axis, each in enumerate(edges)])
            for ends in (lows, highs)
        )

        def fault(what: str, cell: Sequence[int]) -> InputError:
            place = [int(each[index]) for each, index in zip(edges, cell, strict=True)][: len(self.shape)]
            return InputError(f"{self.label} was saved in boxes that {what} at {place}. {NOT_ONE_SAVE}")

        covered = np.zeros(cells, bool)
        for start, stop in zip(first.tolist(), last.tolist(), strict=True):
            box = covered[tuple(map(slice, start, stop))]
            if box.any():
                raise fault("overlap", np.argwhere(box)[0] + start)
            box[...] = True
        if not covered.all():
            raise fault("leave a gap", np.argwhere(~covered)[0])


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
