"""Making lazy tensors from constants, joining them and cutting them up."""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from ..common.arithmetic import ceil_div
from .dtypes import F32, F64, Array, DType
from .reading import Request
from .tensor import Tensor


class _Constant(Tensor):
    unchecked = True

    def __init__(self, values: Array, label: str) -> None:
        super().__init__(values.shape, values.dtype, label=label)
        self.values = values.reshape(self.rows, self.columns)

    def produce(self, row: int, column: int, out: Array) -> None:
        out[...] = self.values[row : row + out.shape[0], column : column + out.shape[1]]


def from_array(values: Array, label: str = "") -> Tensor:
    """A tensor over memory, which must not change afterwards."""
    return _Constant(values, label)


def full(shape: Sequence[int], value: float, dtype: DType) -> Tensor:
    return from_array(np.broadcast_to(np.array(value, dtype), tuple(shape)))


def zeros(shape: Sequence[int], dtype: DType) -> Tensor:
    return full(shape, 0, dtype)


class Joined(Tensor):
    def __init__(self, parts: Sequence[Tensor], axis: int, shape: Sequence[int]) -> None:
        dtypes = {part.dtype for part in parts}
        super().__init__(shape, dtypes.pop() if len(dtypes) == 1 else F64 if F64 in dtypes else F32, parts)
        self.parts, self.axis = parts, axis
        lengths = [part.columns if axis else part.rows for part in parts]
        self.starts = array("q", itertools.accumulate(lengths, initial=0))

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        begin = column if self.axis else row
        end = begin + out.shape[self.axis]
        for index in range(bisect.bisect_right(self.starts, begin) - 1, bisect.bisect_left(self.starts, end)):
            start = self.starts[index]
            low, high = max(begin, start), min(end, self.starts[index + 1])
            if self.axis:
                yield Request(self.parts[index], row, low - start, out[:, low - begin : high - begin])
            else:
                yield Request(self.parts[index], low - start, column, out[low - begin : high - begin])


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join along the first axis, or matrices along the second. Mixed float dtypes widen, so nothing is rounded."""
    shape = list(parts[0].shape)
    others = {each[:axis] + each[axis + 1 :] for each in {part.shape for part in parts}}
    if len(others) > 1 or not (axis == 0 or (axis == 1 and len(shape) == 2)):
        raise ValueError(f"cannot join {list(parts)} on axis {axis}")
    shape[axis] = sum(part.shape[axis] for part in parts)
    return parts[0] if len(parts) == 1 else Joined(parts, axis, shape)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Join along a new first axis. Matrices need no view for that, as a stack of them is their rows end to end."""
    if len(parts) > 1 and len(parts[0].shape) > 1 and all(part.shape == parts[0].shape for part in parts):
        return Joined(parts, 0, (len(parts), *parts[0].shape))
    return concat([part.reshape(1, *part.shape) for part in parts])


def split(tensor: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut into a number of equal parts, or into parts of the given sizes."""
    total = tensor.shape[axis]
    sizes = [total // sizes] * sizes if isinstance(sizes, int) else sizes
    if sum(sizes) != total:
        raise ValueError(f"cannot split axis {axis} of {tensor} into {sizes}")
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [tensor[:, begin:end] if axis else tensor[begin:end] for begin, end in bounds]


def pad(tensor: Tensor, length: int, axis: int = 0) -> Tensor:
    """Append zeros until `axis` has `length` entries."""
    missing = list(tensor.shape)
    missing[axis] = length - missing[axis]
    return concat([tensor, zeros(missing, tensor.dtype)], axis) if missing[axis] else tensor


class _RepeatedRows(Tensor):
    def __init__(self, parent: Tensor, times: int, rows: int) -> None:
        super().__init__((rows, *parent.shape[1:]), parent.dtype, [parent])
        self.parent, self.times = parent, times

    def produce(self, row: int, column: int, out: Array) -> None:
        top, above = divmod(row, self.times)
        distinct = np.empty((ceil_div(above + len(out), self.times), out.shape[1]), self.dtype)
        self.parent.read_into(distinct, top, column)
        out[...] = distinct[np.arange(above, above + len(out)) // self.times]


def repeat_rows(tensor: Tensor, times: int, rows: int) -> Tensor:
    """Each row of a matrix or a vector `times` over, up to `rows` rows."""
    return tensor if times == 1 else _RepeatedRows(tensor, times, rows)
