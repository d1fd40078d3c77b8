"""Grids: the values that a quantised weight may take."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tensors.compose import from_array
from ..tensors.dtypes import E4M3, F32, FLOATS, I8, U8, DType, largest
from ..tensors.tensor import Tensor


@dataclass(frozen=True)
class Codes:
    """What stands for one weight: an integer (I8 if signed, else U8), a minifloat, or an index into `levels`."""

    dtype: DType
    bits: int = 8
    levels: Tensor | None = None

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Levels are equal only if they are the same tensor, so the tables of this module travel by name."""
        return {FP4: "FP4", IQ4: "IQ4"}.get(self) or (Codes, (self.dtype, self.bits, self.levels))

    @property
    def is_integer(self) -> bool:
        return self.levels is None and self.dtype not in FLOATS

    @functools.cached_property
    def limit(self) -> float:
        """The level that the largest magnitude of a symmetric block gets."""
        if self.levels:
            return float(np.abs(self.levels.numpy(F32)).max())
        if self.dtype in FLOATS:
            return largest(self.dtype)
        return float(2 ** (self.bits - 1) - 1)


INT8, INT4, UINT4, FP8 = Codes(I8), Codes(I8, 4), Codes(U8, 4), Codes(E4M3)
UINT4_MIDDLE = 8
"""The zero point of symmetric 4-bit codes that are stored unsigned."""
FP4 = Codes(U8, 4, from_array(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32)))
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4 = Codes(U8, 4, from_array(np.array(_IQ4_LEVELS, F32)))


@dataclass(frozen=True)
class Grid:
    """A weight is (level of its code - zero point) * scale - minimum + bias."""

    codes: Codes
    rows: int | None = 1
    columns: int | None = None
    """The rows and columns of a block, which shares a scale. None means all."""
    scales: DType | Grid = F32
    """A grid where the scales are quantised in turn, as in NVFP4 and the K-quants."""
    zeros: DType | None = None
    minimums: DType | Grid | None = None
    bias: float = 0
    signed_scales: bool = False
    """Whether a scale may be negative, so that a block's extreme can take the lowest code whatever its sign."""
    least_scale: float = 2.0**-60
    """Keeps a block of zeros from a division by zero. The product of two such scales is still normal."""

    @property
    def is_per_tensor(self) -> bool:
        return self.rows is None and self.columns is None

    @property
    def is_per_row(self) -> bool:
        return self.rows == 1 and self.columns is None

    @property
    def is_in_squares(self) -> bool:
        """Whether a block has several rows, but not all."""
        return self.rows not in (1, None)

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one number scales a whole matrix, alone or above the scales of its blocks."""
        return self.is_per_tensor or (isinstance(self.scales, Grid) and self.scales.has_tensor_scale)

    @property
    def shares_across_rows(self) -> bool:
        return self.rows != 1 or (isinstance(self.scales, Grid) and self.scales.shares_across_rows)


@functools.lru_cache(256)
def grid_of(
    codes: Codes, rows: int | None, columns: int | None, scales: DType = F32, zeros: DType | None = None
) -> Grid:
    """The grid of a stored matrix. A mixture's many matrices share one such object."""
    return Grid(codes, rows, columns, scales, zeros)
