"""yalm's int4, laid out for integer dot products. docs/reference/yalm.md specifies the bytes.

A *block* holds 16 rows by 32 columns: their codes, and 16 bits for each row's scale and zero point.
A *tile* is the blocks of those 16 rows.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...common.arithmetic import ceil_div
from ...tensors import kernels
from ...tensors.dtypes import F32, U8, Array, DType
from ...tensors.tensor import Tensor
from ..quantized_tensor import QuantizedTensor, from_fields
from ..schemes import SCHEMES, YALM_INT4
from .whole_rows import Packed

ROWS, GROUP = 16, 32
_CODE_BYTES = ROWS * GROUP // 2
_BLOCK_BYTES = _CODE_BYTES + 2 * ROWS
SCALE_SHIFT = 18
"""A scale's index is its fp32 bits without this many of the lowest, which leaves 5 bits of mantissa."""
LEAST_SCALE = (127 - 26) << 5


def scale_of(index: Array) -> Array:
    return (index.astype(np.int32) << SCALE_SHIFT).view(F32)


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, ROWS), ceil_div(columns, GROUP) * _BLOCK_BYTES


class Tiles(Packed):
    """A matrix or a stack of them, with one tile in each row. Weights of 0 fill up the last tile and the last block."""

    def __init__(self, quantized: QuantizedTensor) -> None:
        super().__init__(quantized, tiled_shape(*quantized.shape[-2:])[1], ROWS)

    def pack(self, rows: range, out: Array) -> None:
        groups, width = self.columns // _BLOCK_BYTES, self.quantized.columns
        codes, zeros = self.field("codes", rows), self.field("zeros", rows)
        indices = self.field("scales", rows).view(np.int32) >> SCALE_SHIFT
        if codes.shape != (len(out) * ROWS, groups * GROUP):
            codes = np.pad(codes, ((0, -len(rows) % ROWS), (0, -width % GROUP)))
            codes[: len(rows), width:] = np.rint(zeros[:, -1:])
        grids = np.zeros((len(codes), groups), np.uint16)
        grids[: len(rows)] = (indices - LEAST_SCALE) << 6 | (zeros * 4).astype(np.int32)
        eights = codes.view(np.uint64)  # A word holds four columns in its low nibbles, and the next four in its high.
        words = (eights | eights >> 28).astype(np.uint32).reshape(len(out), ROWS, groups, -1)
        blocks = out.reshape(len(out), groups, _BLOCK_BYTES)
        blocks[..., :_CODE_BYTES].view(np.uint32).reshape(len(out), groups, -1, ROWS)[...] = words.transpose(0, 2, 3, 1)
        blocks[..., _CODE_BYTES:].view(np.uint16)[...] = grids.reshape(len(out), ROWS, groups).transpose(0, 2, 1)


def from_tiles(tiles: Tensor, rows: int, columns: int) -> QuantizedTensor:
    found = from_fields(YALM_INT4, columns, lambda name, dtype, width: _Field(tiles, name, dtype, (rows, width)))
    return replace(found, scheme=SCHEMES["int4"])


class _Field(Tensor):
    def __init__(self, tiles: Tensor, name: str, dtype: DType, shape: tuple[int, int]) -> None:
        super().__init__(shape, dtype, [tiles])
        self.tiles, self.name = tiles, name

    def produce(self, row: int, column: int, out: Array) -> None:
        top, above = divmod(row, ROWS)
        stored = self.tiles[top : ceil_div(row + len(out), ROWS)].numpy()
        blocks = stored.reshape(len(stored), -1, _BLOCK_BYTES)
        if self.name == "codes":
            words = blocks[..., :_CODE_BYTES].view(np.uint32).reshape(len(stored), -1, ROWS).transpose(0, 2, 1)
            found = kernels.split_nibbles(words.copy().view(U8).reshape(len(stored), -1), run=4)
        else:
            grids = blocks[..., _CODE_BYTES:].view(np.uint16).transpose(0, 2, 1)
            found = scale_of((grids >> 6) + LEAST_SCALE) if self.name == "scales" else (grids & 63) / F32.type(4)
        out[...] = found.reshape(len(stored) * ROWS, -1)[above : above + len(out), column : column + out.shape[1]]
