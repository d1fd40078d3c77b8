"""The second half of step 3: every stored value against the source's, within its rounding step."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..canonical.model import Model
from ..common.errors import InputError
from ..quantization.quantized_tensor import quantized_under
from ..quantization.steps import coarsest, rounding_step
from ..tensors import kernels
from ..tensors.dtypes import F32, Array, DType
from ..tensors.measured import peak_of
from ..tensors.reading import Request
from ..tensors.scratch import scratch
from ..tensors.tensor import Tensor

_FOLDING_SLACK = 2.0**-21
"""A few fp32 operations, in another order than ours."""
_QUANTIZING_SLACK = 2.0**-9
"""Other tools divide by the scale in 16 bits."""
_FINEST = 2.0**-27
"""Half the least step of fp8, whose scales have a floor."""
_SHARED_SCALE_FLOOR = 2.0**-14
"""Of a matrix's peak. Where rows share a scale, with other matrices too, smaller values than this may be lost."""
_MOST_VALUES = 2 << 20
"""In a block. Each thread holds several in fp32."""


class Comparison(NamedTuple):
    changed: bool
    """Whether the export rounds any value."""
    fault: str | None = None


def compare_tensors(stored: Model, expected: Model, folded: Collection[str], pool: Executor) -> list[Comparison]:
    return list(pool.map(lambda name: _compare(name, stored[name], expected[name], name in folded), stored.tensors))


def _compare(name: str, stored: Tensor, expected: Tensor, is_folded: bool) -> Comparison:
    steps = rounding_step(stored)
    changed = is_folded or steps is not None or not _holds(stored.dtype, expected.dtype)
    grids = [each.grid for each in quantized_under([stored])] if steps else []
    most_moved = max(map(coarsest, grids), default=0.0)
    floor = _FINEST
    if any(grid.shares_across_rows for grid in grids):
        floor += peak_of([expected]).value() * _SHARED_SCALE_FLOOR
    for row, height in _spans(stored, expected):
        with scratch((height, stored.columns), stored.dtype) as block:
            try:
                stored.read_into(block, row)
            except InputError as error:
                return Comparison(changed, str(error))
            if steps is None and _is_nearest(block, expected, row):
                continue
            ours, theirs = block.astype(F32), _rows(expected, row, height)
        allowed = _allowance(theirs, stored.dtype, is_folded)
        if steps:  # Cap the tolerance by the row's peak, so that an inflated scale cannot hide an error.
            size = np.abs(theirs)
            allowed += np.minimum(_rows(steps, row, height) / 2, size.max(axis=1, keepdims=True) * most_moved + floor)
            allowed += size * _QUANTIZING_SLACK
        wrong = np.abs(ours - theirs) > allowed
        if wrong.any():
            at = down, across = divmod(int(wrong.argmax()), stored.columns)
            place = [row + down, across][: len(stored.shape)]
            return Comparison(
                changed,
                f"{_label_at(stored, row + down, across)} is wrong: {name}{place} is {ours[at]:.7g}, but the source "
                f"gives {theirs[at]:.7g}, and rounding explains a difference of {allowed[at]:.2g} at most.",
            )
    return Comparison(changed)


def _holds(stored: DType, source: DType) -> bool:
    return stored == source or stored.itemsize > source.itemsize


def _spans(stored: Tensor, expected: Tensor) -> Iterator[tuple[int, int]]:
    size = min(max(stored.block_bytes, expected.block_bytes) // stored.dtype.itemsize, _MOST_VALUES)
    step = max(1, size // stored.columns)
    return ((row, min(step, stored.rows - row)) for row in range(0, stored.rows, step))


def _is_nearest(block: Array, expected: Tensor, row: int) -> bool:
    """The usual case, decided at the speed of memory: the bits are those of the source, rounded to nearest."""
    with scratch(block.shape, block.dtype) as rounded:
        try:
            expected.read_into(rounded, row)
        except InputError:  # It overflows this dtype. If the source is damaged, the next read says so.
            return False
        return np.array_equal(kernels.bits(block), kernels.bits(rounded))


def _rows(tensor: Tensor, row: int, height: int) -> Array:
    block = np.empty((height, tensor.columns), F32)
    tensor.read_into(block, row)
    return block


def _allowance(values: Array, dtype: DType, is_folded: bool) -> Array:
    """Half a step of the dtype, or a whole one after a fold, which may round twice."""
    info, size = ml_dtypes.finfo(dtype), np.abs(values)
    powers = (np.maximum(size, float(info.smallest_normal)).view(np.uint32) & np.uint32(0x7F800000)).view(F32)
    allowed: Array = powers * (float(info.eps) * (1.0 if is_folded else 0.5))
    if is_folded:
        allowed += size * _FOLDING_SLACK
    return allowed


def _label_at(tensor: Tensor, row: int, column: int) -> str:
    """Follow one element down to the file, and so to the rank, that holds it."""
    request = Request(tensor, row, column, np.empty((1, 1), tensor.dtype))
    while onward := list(request.tensor.route(*request[1:]) or ()):
        request = onward[0]
    return request.tensor.label
