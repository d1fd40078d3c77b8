"""A quantised weight as a kind of tensor. It reads as floats, and an exporter with the same scheme copies its parts."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..common.arithmetic import ceil_div
from ..common.errors import InputError
from . import kernels
from .compose import from_array
from .dtypes import F32, FLOATS, U8, Array
from .scratch import scratch
from .tensor import Tensor

E2M1 = from_array(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32))
"""The levels of FP4, by code."""


@dataclass(frozen=True, slots=True)
class Parts:
    """A weight is (code - zero) * scale * global scale, where a code stands for its level if there are `levels`."""

    scheme: str
    """A key of `schemes.SCHEMES`."""
    codes: Tensor
    """One for each weight, unpacked: fp8, or a byte that holds `bits` bits."""
    scales: Tensor
    """One for each block, as a matrix."""
    group: int
    """The columns of a block."""
    block_rows: int = 1
    bits: int = 8
    zeros: Tensor | None = None
    """In the shape of `scales`."""
    levels: Tensor | None = None
    order: Tensor | None = None
    """Each column's group, where that is not given by its place (GPTQ's act-order)."""
    global_scales: tuple[Tensor, ...] = ()
    """One number, if there is a second level of scale. A joined matrix has that of each of its pieces."""
    input_scales: tuple[Tensor, ...] = ()
    """In the same way, the calibrated scale of the activations that meet this matrix."""
    input_factors: tuple[Tensor, ...] = ()
    """In the same way, AWQ's factor for each column, which the consumer applies to the input instead."""
    weight_only: bool = False
    """Whether activations stay in 16 bits, though the scheme would round them."""

    @property
    def row_scales(self) -> Tensor:
        """The scales with a row for each row of codes."""
        return repeat_rows(self.scales, self.block_rows, self.codes.rows)


class OnGrid(Tensor):
    """A tensor whose values have been rounded to a grid that it knows."""

    coarsest = 1 / 13
    """As a share of a row's peak, the most that rounding moves a value: by default a little over half an int4 step."""
    shares_scales = False
    """Whether a row's scale also depends on other rows."""

    def steps(self) -> Tensor:
        """For each element, the gap between its neighbours on the grid."""
        raise NotImplementedError


class Quantized(OnGrid):
    unchecked = True

    def __init__(self, parts: Parts) -> None:
        zeros = (parts.zeros,) if parts.zeros else ()
        super().__init__(parts.codes.shape, F32, (parts.codes, parts.scales, *zeros, *parts.global_scales))
        self.parts = parts
        self.shares_scales = parts.block_rows > 1 or bool(parts.global_scales) or parts.scheme == "bnb-4bit"
        if parts.levels or parts.bits < 4:
            self.coarsest = 0.22 if parts.levels else 2.0 ** (1 - parts.bits)

    def produce(self, row: int, column: int, out: Array) -> None:
        parts = self.parts
        groups = column_groups(parts, column, column + out.shape[1])
        scales = self._scales(row, len(out))
        if parts.zeros:
            with scratch(out.shape, U8) as codes:
                parts.codes.read_into(codes, row, column)
                kernels.dequantize(codes, groups, parts.zeros[row : row + len(out)].numpy(F32), scales, out)
        else:
            if parts.levels:
                self._look_up(parts.levels.numpy(F32), row, column, out)
            else:
                parts.codes.read_into(out, row, column)
            self._multiply(out, scales, groups)
        for factors in parts.input_factors:
            out *= factors[column : column + out.shape[1]].numpy(F32)

    def steps(self) -> Tensor:
        return _Steps(self.parts)

    def _scales(self, row: int, height: int) -> Array:
        scales = self.parts.row_scales[row : row + height].numpy(F32)
        with np.errstate(over="ignore"):
            for global_scale in self.parts.global_scales:
                scales *= global_scale.numpy(F32).reshape(())
        return scales

    def _look_up(self, table: Array, row: int, column: int, out: Array) -> None:
        with scratch(out.shape, U8) as codes:
            self.parts.codes.read_into(codes, row, column)
            np.take(table, codes, out=out, mode="clip")

    def _multiply(self, out: Array, scales: Array, groups: Array) -> None:
        low, high = int(groups.min()), int(groups.max()) + 1
        is_whole_groups = not self.parts.order and len(groups) == (high - low) * self.parts.group
        with np.errstate(over="ignore", invalid="ignore"):
            if high - low == 1 or is_whole_groups:
                by_group = out.reshape(len(out), high - low, -1)
                by_group *= scales[:, low:high, None]
            else:
                out *= scales[:, groups]


class _Steps(Quantized):
    def produce(self, row: int, column: int, out: Array) -> None:
        parts, scales = self.parts, np.abs(self._scales(row, len(out)))
        if parts.levels:
            self._look_up(_widest_gaps(parts.levels.numpy(F32)), row, column, out)
        elif parts.codes.dtype in FLOATS:
            parts.codes.read_into(out, row, column)
            info = ml_dtypes.finfo(parts.codes.dtype)
            exponents = np.frexp(np.maximum(np.abs(out), float(info.smallest_normal)))[1] - 1
            out[...] = np.ldexp(float(info.eps), exponents)
        else:
            out[...] = 1
        self._multiply(out, scales, column_groups(parts, column, column + out.shape[1]))
        for global_scale in parts.global_scales:
            # A subnormal e4m3 scale may be too small by 2^-10, which clips a weight of six times the scale.
            np.maximum(out, 2 * 6 * 2.0**-10 * abs(global_scale.numpy(F32).item()), out=out)


def _widest_gaps(levels: Array) -> Array:
    """For each level, the larger distance to the next level below or above."""
    distinct, places = np.unique(levels, return_inverse=True)
    gaps = np.pad(np.diff(distinct), 1)
    return np.asarray(np.maximum(gaps[:-1], gaps[1:])[places], F32)


def column_groups(parts: Parts, left: int, right: int) -> Array:
    """The group of each of some columns."""
    if parts.order is None:
        return np.arange(left, right) // parts.group
    groups = parts.order[left:right].numpy()
    if not 0 <= groups.min() <= groups.max() < parts.scales.columns:
        raise InputError(f"{parts.order.label} names a group that has no scale. Download the file again.")
    return groups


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
