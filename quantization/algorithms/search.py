"""Rounding by search: each group gets the scale and offset that leave the least error, as groups.py finds them."""

from __future__ import annotations

from ...tensors.tensor import Tensor
from ..grid import Grid
from ..quantized_tensor import QuantizedTensor
from ..statistics import Statistics
from .encoder import Encoder
from .nearest import nearest
from .trials import searching


def search(matrix: Tensor, grid: Grid, statistics: Statistics | None = None) -> QuantizedTensor:
    """`matrix` on `grid`, lazily. Where many rows share a scale, as in FP8's blocks, there is nothing to search."""
    if grid.rows != 1:
        return nearest(matrix, grid, statistics)
    return encoder_for(matrix, grid, statistics).searched(searching(grid), statistics and statistics.importance)


def encoder_for(matrix: Tensor, grid: Grid, statistics: Statistics | None) -> Encoder:
    return Encoder(matrix, grid, nearest(matrix, grid, statistics) if grid.shares_across_rows else None)
