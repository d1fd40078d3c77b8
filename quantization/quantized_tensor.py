"""The one representation of a quantised matrix."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..common.arithmetic import ceil_div
from ..common.errors import InputError
from ..tensors import kernels
from ..tensors.compose import repeat_rows
from ..tensors.dtypes import F32, Array, DType
from ..tensors.reading import Readable, Request
from ..tensors.scratch import scratch
from ..tensors.tensor import Tensor
from .grid import Grid
from .schemes import UNNAMED, Scheme


@dataclass(eq=False, repr=False)
class QuantizedTensor(Tensor):
    """Lazy codes and scales on a grid. It reads as floats, and an exporter with the same grid copies them instead."""

    grid: Grid
    codes: Tensor
    """One for each weight, unpacked."""
    scales: Tensor
    """A matrix with one for each block, as `zeros` and `minimums` are. It is quantised itself if the grid says so."""
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    order: Tensor | None = None
    """Each column's group, where that is not given by its place (GPTQ's act-order)."""
    scheme: Scheme = UNNAMED
    input_scales: tuple[Tensor, ...] = ()
    """The calibrated scale of the activations that meet it. A joined matrix has that of each of its pieces."""
    input_factors: tuple[Tensor, ...] = ()
    """In the same way, AWQ's factor for each column, which the consumer applies to the input instead."""
    decoded: Tensor | None = dataclasses.field(default=None, init=False)
    """The same floats by a faster way, if the packing that it was read from has one."""

    unchecked = True
    expansion = F32.itemsize

    def __post_init__(self) -> None:
        super().__init__(self.codes.shape, F32, (self.codes, self.scales, *filter(None, (self.zeros, self.minimums))))

    @property
    def group(self) -> int:
        """The columns of a block."""
        return self.grid.columns or self.columns

    @property
    def row_scales(self) -> Tensor:
        """The scales, with a row for each row of codes."""
        return repeat_rows(self.scales, self.grid.rows or self.rows, self.rows)

    @property
    def tensor_scale(self) -> Tensor | None:
        """The one number that scales the whole matrix, if there is one."""
        if isinstance(self.scales, QuantizedTensor):
            return self.scales.tensor_scale
        return self.scales if self.grid.is_per_tensor else None

    def route(self, row: int, column: int, out: Array) -> Iterable[Request] | None:
        return [Request(self.decoded, row, column, out)] if self.decoded else None

    def produce(self, row: int, column: int, out: Array) -> None:
        rows, right = range(row, row + len(out)), column + out.shape[1]
        groups = column_groups(self.order, self.group, self.scales.columns, column, right)
        scales = read_rows(self.row_scales, rows)
        zeros = read_rows(self.zeros, rows) if self.zeros else np.zeros(scales.shape, F32)
        levels = self.grid.codes.levels.numpy(F32) if self.grid.codes.levels else None
        with scratch(out.shape, self.codes.dtype if self.codes.dtype.itemsize == 1 else F32) as codes:
            self.codes.read_into(codes, row, column)
            kernels.dequantize(codes, levels, groups, zeros, scales, out)
        if self.minimums:
            out -= read_rows(self.minimums, rows).take(groups, axis=1)
        if self.grid.bias:
            out += F32.type(self.grid.bias)
        for factors in self.input_factors:
            out *= factors[column:right].numpy(F32)


def read_rows(tensor: Tensor, rows: range, dtype: DType = F32) -> Array:
    """Some rows of a matrix, or of a stack of them end to end."""
    found = np.empty((len(rows), tensor.columns), dtype)
    tensor.read_into(found, rows.start)
    return found


def column_groups(order: Tensor | None, group: int, count: int, left: int, right: int) -> Array:
    """For each column from `left` to `right`, which of a row's `count` groups it is in."""
    if order is None:
        return _groups_by_place(group, left, right)
    groups = order[left:right].numpy()
    if not 0 <= groups.min() <= groups.max() < count:
        raise InputError(f"{order.label} names a group that has no scale. Download the file again.")
    return groups


@functools.lru_cache(32)
def _groups_by_place(group: int, left: int, right: int) -> Array:
    return np.arange(left, right) // group


def from_fields(
    grid: Grid, columns: int, field: Callable[[str, DType, int], Tensor], path: str = ""
) -> QuantizedTensor:
    """A quantised matrix whose tensors `field(name, dtype, columns)` gives. Names are paths, like "scales.codes"."""
    blocks = ceil_div(columns, grid.columns or columns)

    def per_block(name: str, kind: DType | Grid) -> Tensor:
        if isinstance(kind, Grid):
            return from_fields(kind, blocks, field, f"{path}{name}.")
        return field(path + name, kind, blocks)

    zeros = None if grid.zeros is None else per_block("zeros", grid.zeros)
    minimums = None if grid.minimums is None else per_block("minimums", grid.minimums)
    codes = field(f"{path}codes", grid.codes.dtype, columns)
    return QuantizedTensor(grid, codes, per_block("scales", grid.scales), zeros, minimums)


def quantized_under(tensors: Iterable[Readable]) -> Iterator[QuantizedTensor]:
    """The quantised weights that reading `tensors` dequantises. Each comes once."""
    waiting, seen = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        if isinstance(tensor, QuantizedTensor):
            yield tensor
        else:
            waiting += tensor.parents
