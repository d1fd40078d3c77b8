"""Matrices in 4 bits, laid out for integer dot products. docs/reference/yalm.md specifies the bytes.

A weight is `scale * (code - zero)`. Each row has a grid (a scale and a zero, 16 bits together) for every 32 columns.
A *block* holds the codes and grids of 16 rows by 32 columns, and a *tile* is the blocks of those 16 rows.
"""

from __future__ import annotations

import numpy as np

from ..common.arithmetic import ceil_div
from ..common.errors import InputError
from . import kernels
from .compose import pad
from .dtypes import F32, U8, Array
from .quantized import OnGrid
from .scratch import scratch
from .tensor import Tensor

_ROWS, _GROUP = 16, 32
_CODE_BYTES = _ROWS * _GROUP // 2
_BLOCK_BYTES = _CODE_BYTES + 2 * _ROWS
_SCALE_SHIFT = 18
"""A scale's index is its fp32 bits without this many of the lowest, which leaves 5 bits of mantissa."""
_LEAST_SCALE = (127 - 26) << 5
_MOST_SCALE = _LEAST_SCALE + 1023
_SCALES_TRIED = 6
_NIBBLE_SHIFTS = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)
"""Where each of 8 columns lies in a row's 32-bit word."""

_round_in_c = getattr(kernels.load_extension("._kernels", __package__), "int4_tiles", None)


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, _ROWS), ceil_div(columns, _GROUP) * _BLOCK_BYTES


def to_tiles(matrix: Tensor) -> Tensor:
    """U8, with one tile in each row. Zeros fill up the last tile and each tile's last block."""
    tiles, width = tiled_shape(matrix.rows, matrix.columns)
    return _Tiles(pad(pad(matrix, tiles * _ROWS), width // _BLOCK_BYTES * _GROUP, axis=1))


def from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """The weights, in fp32."""
    return _Weights(tiles, (rows, columns))


class _Tiles(Tensor):
    def __init__(self, padded: Tensor) -> None:
        super().__init__(tiled_shape(padded.rows, padded.columns), U8, [padded])
        self.padded = padded

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(column, _BLOCK_BYTES)
        groups = ceil_div(skipped + out.shape[1], _BLOCK_BYTES)
        step = min(len(out), max(1, self.block_bytes // (_ROWS * groups * _GROUP * F32.itemsize)))
        with (
            scratch((step * _ROWS, groups * _GROUP), F32) as weights,
            scratch((step, groups * _BLOCK_BYTES), U8) as tiles,
        ):
            for start in range(0, len(out), step):
                count = min(step, len(out) - start)
                self.padded.read_into(weights[: count * _ROWS], (row + start) * _ROWS, first * _GROUP)
                if not (_round_in_c or round_in_numpy)(weights[: count * _ROWS], tiles[:count]):
                    raise InputError(
                        f"{self.label or 'A matrix'} has neighbouring weights that lie about 1,000 or more apart, "
                        "which int4 cannot hold. Use --quant int8."
                    )
                out[start : start + count] = tiles[:count, skipped : skipped + out.shape[1]]


def round_in_numpy(weights: Array, tiles: Array) -> bool:
    """Fill `tiles`, and return whether every group found a scale. native/int4_tiles.c gives the same bits."""
    x = np.ascontiguousarray(weights.reshape(len(tiles), _ROWS, -1, _GROUP).transpose(3, 0, 2, 1))
    with np.errstate(all="ignore"):
        index, zero, error = _search(x)
        codes = np.rint(x * (1 / _scale_of(index)) + zero).clip(0, 15).astype(np.uint32)
    shifted = codes.reshape(-1, 8, *index.shape) << _NIBBLE_SHIFTS[:, None, None, None]
    words = np.ascontiguousarray(shifted.sum(axis=1, dtype=np.uint32).transpose(1, 2, 0, 3))
    grids = ((index - _LEAST_SCALE) << 6 | (zero * 4).astype(np.int32)).astype(np.uint16)
    blocks = np.concatenate([words.reshape(*index.shape[:2], -1).view(U8), grids.view(U8)], axis=-1)
    tiles[...] = blocks.reshape(tiles.shape)
    return bool(np.isfinite(error).all())


def _search(x: Array) -> tuple[Array, Array, Array]:
    """The scale index, zero and error of the best grid for each group, which lies along the first axis.

    It tries the finest few scales, each with every quarter of a step for the zero. A grid must bring every weight
    within half a step, and the least squared error wins.
    """
    low, high = np.minimum(x.min(axis=0), 0), np.maximum(x.max(axis=0), 0)
    finest = np.maximum((np.abs((high - low) / 16).view(np.int32) >> _SCALE_SHIFT) + 1, _LEAST_SCALE)
    best_index, best_zero = np.full_like(finest, _LEAST_SCALE), np.zeros_like(low)
    best_error = np.full_like(low, np.inf)
    for attempt in range(_SCALES_TRIED):
        index = np.minimum(finest + attempt, _MOST_SCALE)
        scale = _scale_of(index)
        inverse = 1 / scale
        for fraction in (0.0, 0.25, 0.5, 0.75):
            codes = x * inverse + fraction
            error = np.square(codes - np.rint(codes)).sum(axis=0) * scale * scale
            zero = np.maximum(np.rint(-low * inverse - fraction), 0) + fraction
            better = (error < best_error) & (high * inverse + zero <= 15.5)
            best_index[better], best_zero[better], best_error[better] = index[better], zero[better], error[better]
    return best_index, best_zero, best_error


def _scale_of(index: Array) -> Array:
    return (index.astype(np.int32) << _SCALE_SHIFT).view(F32)


class _Weights(OnGrid):
    def __init__(self, tiles: Tensor, shape: tuple[int, ...], gives_steps: bool = False) -> None:
        super().__init__(shape, F32, [tiles])
        self.tiles, self.gives_steps = tiles, gives_steps

    def steps(self) -> Tensor:
        return _Weights(self.tiles, self.shape, gives_steps=True)

    def produce(self, row: int, column: int, out: Array) -> None:
        height, width = out.shape
        (top, above), (left, before) = divmod(row, _ROWS), divmod(column, _GROUP)
        stored = np.empty(tiled_shape(above + height, before + width), U8)
        self.tiles.read_into(stored, top, left * _BLOCK_BYTES)
        blocks = stored.reshape(len(stored), -1, _BLOCK_BYTES)
        grids = blocks[..., _CODE_BYTES:].view(np.uint16).transpose(0, 2, 1).reshape(len(stored) * _ROWS, -1)
        grids = np.ascontiguousarray(grids[above : above + height])
        scales, groups = _scale_of((grids >> 6) + _LEAST_SCALE), np.arange(before, before + width) // _GROUP
        if self.gives_steps:
            np.take(scales, groups, axis=1, out=out)
            return
        words = blocks[..., :_CODE_BYTES].view(np.uint32).reshape(len(stored), -1, _ROWS).transpose(0, 2, 1)
        codes = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1).reshape(len(stored) * _ROWS, -1)
        wanted = codes.view(U8)[above : above + height, before : before + width]
        kernels.dequantize(wanted, groups, (grids & 63).astype(F32) / 4, scales, out)
