"""Rounding by search: each group gets the scale and offset that leave the least error, as groups.py finds them."""

from __future__ import annotations

import threading
import weakref

import numpy as np

from ...tensors.dtypes import F32, Array
from ...tensors.tensor import Tensor
from ..grid import Grid
from ..packing.ggml import BY_GRID
from ..quantized_tensor import QuantizedTensor
from ..statistics import Statistics
from .encoder import Encoder, Fields
from .found_scales import FoundScales
from .groups import Found
from .importance import importance_for
from .nearest import nearest, with_tensor_scale
from .trials import searching, with_given_scales

_latest = threading.local()
"""Each thread's latest importance, since a guess reads the matrix."""


def search(matrix: Tensor, grid: Grid, statistics: Statistics | None = None) -> QuantizedTensor:
    """`matrix` on `grid`, lazily. Where many rows share a scale, as in FP8's blocks, there is nothing to search."""
    if grid.rows != 1:
        return nearest(matrix, grid, statistics)
    encoder = encoder_for(matrix, grid, statistics)
    return encoder.lazily(_Search(encoder, statistics.importance if statistics else None))


def encoder_for(matrix: Tensor, grid: Grid, statistics: Statistics | None) -> Encoder:
    shared = nearest(matrix, grid, statistics) if grid.shares_across_rows else None
    if shared and not grid.is_per_tensor and (scale := shared.tensor_scale):
        # One layout stores this scale's reciprocal. After two of those, it comes back from there with the same bits.
        shared = with_tensor_scale(matrix, grid, scale.map(np.reciprocal).map(np.reciprocal))
    return Encoder(matrix, grid, shared)


class _Search:
    """Rounds a run of one matrix's rows."""

    def __init__(self, encoder: Encoder, measured: Tensor | None) -> None:
        self.encoder = encoder
        self.measured = measured
        self.found: FoundScales | None = None
        grid = encoder.grid
        if grid.zeros is None and grid not in BY_GRID:  # ggml's and yalm's blocks hold their own scales.
            self.scale_field, dtype, count = next(each for each in encoder.fields if each[0].startswith("scales"))
            self.found = FoundScales(encoder.matrix.rows, count, dtype)

    def __call__(self, weights: Array, rows: range) -> Fields:
        if self.found is None:
            return self._searched(weights, rows)
        with self.found.lock(rows.start // self.encoder.run_rows):
            scales = self.found.get(rows)
            if scales is None:
                fields = self._searched(weights, rows)
                self.found.put(rows, fields[self.scale_field])
                return fields
        return self._with_scales(weights, rows, scales.astype(F32))

    def _searched(self, weights: Array, rows: range) -> Fields:
        return self.encoder.rounded(searching(self.encoder.grid), weights, rows, self._importance(rows.start))

    def _with_scales(self, weights: Array, rows: range, scale_codes: Array) -> Fields:
        encoder = self.encoder
        groups = encoder.grouped(weights)
        units = encoder.units(groups, rows)
        given = with_given_scales(searching(encoder.grid))
        found = given(groups, np.ones_like(groups[:1]), (units * scale_codes).reshape(2, -1))
        return encoder.encode(Found(found.levels.reshape(len(rows), -1), scale_codes, scale_codes), units)

    def _importance(self, row: int) -> Array:
        matrix = self.encoder.matrix
        height = matrix.shape[-2]
        top = row - row % height
        key = weakref.ref(self), top
        if getattr(_latest, "key", None) != key:
            _latest.importance = importance_for(matrix, range(top, top + height), self.measured)
            _latest.key = key
        importance: Array = _latest.importance
        return importance
