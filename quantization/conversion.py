"""Changes of grid that alter no value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..common.arithmetic import ceil_div
from ..tensors.compose import repeat_rows
from ..tensors.dtypes import F32
from ..tensors.tensor import Tensor
from .grid import Grid
from .quantized_tensor import QuantizedTensor
from .schemes import FP8_ROWS, fp8_scheme


def convert(tensor: QuantizedTensor, grid: Grid) -> QuantizedTensor | None:
    """The same codes in the blocks of `grid`, or None if a value would change. Larger blocks read the scales."""
    if tensor.grid.codes != grid.codes or tensor.order:
        return None
    if (tensor.grid.rows, tensor.grid.columns) != (grid.rows, grid.columns):
        wanted = {"scales": tensor.row_scales, "zeros": tensor.zeros, "minimums": tensor.minimums}
        fields = {name: _in_blocks(each, tensor, grid) for name, each in wanted.items() if each}
        if not all(fields.values()):
            return None
        tensor = replace(tensor, grid=replace(tensor.grid, rows=grid.rows, columns=grid.columns), **fields)  # type: ignore[arg-type]
    if not isinstance(grid.scales, Grid):
        return tensor
    scales = convert(tensor.scales, grid.scales) if isinstance(tensor.scales, QuantizedTensor) else None
    return scales and replace(tensor, grid=replace(tensor.grid, scales=scales.grid), scales=scales)


def _in_blocks(by_row: Tensor, tensor: QuantizedTensor, grid: Grid) -> Tensor | None:
    """Values for each row and group of `tensor`, as values for each block of `grid`."""
    if grid.is_per_tensor:
        return None if np.ptp(by_row.numpy(F32)) else by_row[:1, :1]
    if grid.rows != 1:
        return None
    if grid.columns is None:
        return None if by_row.columns > 1 and np.ptp(by_row.numpy(F32), axis=1).any() else by_row[:, :1]
    if tensor.group % grid.columns:
        return None
    times = tensor.group // grid.columns
    repeated = repeat_rows(by_row.reshape(by_row.size), times, by_row.size * times)
    return repeated.reshape(by_row.rows, by_row.columns * times)[:, : ceil_div(tensor.columns, grid.columns)]


def simplified(joined: QuantizedTensor) -> QuantizedTensor | None:
    """A joined matrix, with each scale that its pieces repeat given once. It reads those scales.

    None if the pieces differ in a scale of which a matrix has only one. FP8 matrices with a scale each are still exact
    as one with a scale for each row, which needs none for its input.
    """
    inputs, factors, usual = _distinct(joined.input_scales), _distinct(joined.input_factors), joined.scheme.weights
    order = None if is_in_order(joined) else joined.order
    joined = replace(joined, order=order, input_scales=inputs[:1], input_factors=factors[:1])
    if usual.columns is None and not usual.codes.is_integer:
        if (
            usual.is_per_tensor
            and len(inputs) == 1
            and (whole := convert(joined, replace(usual, codes=joined.grid.codes)))
        ):
            return whole
        by_row = convert(joined, Grid(joined.grid.codes))
        return by_row and replace(by_row, scheme=fp8_scheme(FP8_ROWS), input_scales=())
    if len(inputs) > 1 or len(factors) > 1:
        return None
    return convert(joined, usual) if usual.has_tensor_scale else joined


def is_in_order(tensor: QuantizedTensor) -> bool:
    """Whether each column's group is that of its place. GPTQ stores an index even then."""
    return tensor.order is None or np.array_equal(tensor.order.numpy(), np.arange(tensor.columns) // tensor.group)


def _distinct(scales: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if len(scales) < 2:
        return tuple(scales)
    return tuple({scale.numpy(F32).tobytes(): scale for scale in scales}.values())
