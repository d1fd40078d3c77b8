"""ggml's block types. Each is a grid, and a list that says where in a block the bits of each field lie."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...common.arithmetic import ceil_div
from ...tensors import kernels
from ...tensors.dtypes import F32, I8, U8, Array, DType
from ...tensors.reading import Readable
from ...tensors.scratch import scratch
from ...tensors.tensor import Tensor
from .. import schemes
from ..grid import FP4, Grid
from ..quantized_tensor import QuantizedTensor, from_fields
from ..schemes import Scheme
from .whole_rows import Packed


class Bits(NamedTuple):
    """`length` bytes of a field, from `first` on, each give `width` bits to as many neighbouring bytes of the block."""

    field: str
    first: int
    length: int
    width: int = 8
    shift: int = 0
    """Where those bits start in the field's bytes."""
    place: int = 0
    """Where they start in the block's. At 0 they open new bytes, and else they join the latest."""


def whole(field: str, nbytes: int) -> list[Bits]:
    return [Bits(field, 0, nbytes)]


def plane(field: str, count: int, width: int, run: int, shift: int = 0) -> list[Bits]:
    """Some bits of each of `count` codes. Codes that lie `run` apart share a byte, from its lowest bits up."""
    return [
        Bits(field, first, run, width, shift, index * width % 8) for index, first in enumerate(range(0, count, run))
    ]


class BlockType:
    def __init__(self, name: str, number: int, grid: Grid, *fields: Iterable[Bits]) -> None:
        self.name, self.number, self.grid = name, number, grid
        self.nbytes = 0
        moves: dict[str, list[tuple[int, ...]]] = {}
        for bits in (each for field in fields for each in field):
            self.nbytes += 0 if bits.place else bits.length
            move = bits.first, bits.shift, self.nbytes - bits.length, bits.place, bits.length, bits.width
            moves.setdefault(bits.field, []).append(move)
        self.moves = {field: np.array(moves[field], np.int32) for field in sorted(moves)}
        """By field, as `kernels.move_bits` takes them. The codes come first."""
        self.values = max(first + length for first, *_, length, _ in moves["codes"])
        self.offsets = {field: offset for field in moves if (offset := self._offset(field)).any()}
        self.shares_bytes = any(width < 8 for field in moves.values() for *_, width in field)

    @functools.cached_property
    def scheme(self) -> Scheme:
        """That of blocks which are read. ggml's FP4 types differ from the GPU servers' schemes of those names."""
        if self.grid.codes == FP4:
            return Scheme(f"ggml-{self.name.lower()}", self.grid)
        return schemes.SCHEMES.get(self.name.lower(), Scheme(self.name.lower(), self.grid))

    def _offset(self, field: str) -> Array:
        """What is added to a field's bytes. Signed codes of fewer than 8 bits get half their range."""
        if field == "minimums":  # Q4_1 and Q5_1 add theirs, so its sign bit is flipped.
            return np.array([0, 0x80], U8)
        *path, last = field.split(".")
        codes = (getattr(self.grid, path[0]) if path else self.grid).codes
        is_centred = last == "codes" and codes.dtype == I8 and codes.bits < 8
        return np.array(is_centred * 2 ** (codes.bits - 1), U8)


_SCALE = whole("scales", 2)
_MINIMUM = whole("minimums", 2)
_NIBBLES = plane("codes", 32, 4, 16)
_FIFTH_BITS = plane("codes", 32, 1, 1, shift=4)
_BLOCK_SCALE = whole("scales.scales", 2)
_BLOCK_MINIMUM = whole("minimums.scales", 2)
_K_SCALES = [
    *_BLOCK_SCALE,
    *_BLOCK_MINIMUM,
    *(Bits("scales.codes", 0, 4, 6), Bits("scales.codes", 4, 4, 2, shift=4, place=6)),
    *(Bits("minimums.codes", 0, 4, 6), Bits("minimums.codes", 4, 4, 2, shift=4, place=6)),
    *(Bits("scales.codes", 4, 4, 4), Bits("minimums.codes", 4, 4, 4, place=4)),
]
BLOCK_TYPES = (
    BlockType("Q4_0", 2, schemes.Q4_0, _SCALE, _NIBBLES),
    BlockType("Q4_1", 3, schemes.Q4_1, _SCALE, _MINIMUM, _NIBBLES),
    BlockType("Q5_0", 6, schemes.Q5_0, _SCALE, _FIFTH_BITS, _NIBBLES),
    BlockType("Q5_1", 7, schemes.Q5_1, _SCALE, _MINIMUM, _FIFTH_BITS, _NIBBLES),
    BlockType("Q8_0", 8, schemes.Q8_0, _SCALE, whole("codes", 32)),
    BlockType(
        "Q2_K",
        10,
        schemes.Q2_K,
        [Bits("scales.codes", 0, 16, 4), Bits("minimums.codes", 0, 16, 4, place=4)],
        plane("codes", 256, 2, 32),
        _BLOCK_SCALE,
        _BLOCK_MINIMUM,
    ),
    BlockType(
        "Q3_K",
        11,
        schemes.Q3_K,
        plane("codes", 256, 1, 32, shift=2),
        plane("codes", 256, 2, 32),
        plane("scales.codes", 16, 4, 8),
        plane("scales.codes", 16, 2, 4, shift=4),
        _BLOCK_SCALE,
    ),
    BlockType("Q4_K", 12, schemes.Q4_K, _K_SCALES, plane("codes", 256, 4, 32)),
    BlockType("Q5_K", 13, schemes.Q5_K, _K_SCALES, plane("codes", 256, 1, 32, shift=4), plane("codes", 256, 4, 32)),
    BlockType(
        "Q6_K",
        14,
        schemes.Q6_K,
        plane("codes", 256, 4, 64),
        plane("codes", 256, 2, 32, shift=4),
        whole("scales.codes", 16),
        _BLOCK_SCALE,
    ),
    BlockType("IQ4_NL", 20, schemes.IQ4_NL, _SCALE, _NIBBLES),
    BlockType(
        "IQ4_XS",
        23,
        schemes.IQ4_XS,
        _BLOCK_SCALE,
        plane("scales.codes", 8, 2, 1, shift=4),
        plane("scales.codes", 8, 4, 1),
        plane("codes", 256, 4, 16),
    ),
    BlockType("MXFP4", 39, schemes.MXFP4, whole("scales", 1), _NIBBLES),
    BlockType("NVFP4", 40, schemes.NVFP4_BLOCKS, whole("scales", 4), plane("codes", 64, 4, 8)),
)
BY_GRID = {kind.grid: kind for kind in BLOCK_TYPES}
_BY_NUMBER = {kind.number: kind for kind in BLOCK_TYPES}


class Blocks(Packed):
    """A quantised matrix, or a stack of them, in the block type of its grid. Its rows must be whole blocks."""

    def __init__(self, quantized: QuantizedTensor) -> None:
        self.kind = BY_GRID[quantized.grid]
        super().__init__(quantized, quantized.columns // self.kind.values * self.kind.nbytes)

    def pack(self, rows: range, out: Array) -> None:
        if self.kind.shares_bytes:
            out[...] = 0
        blocks = out.reshape(-1, self.kind.nbytes)
        for name, moves in self.kind.moves.items():
            field = self.field(name, rows).view(U8).reshape(len(blocks), -1)
            if name in self.kind.offsets:
                field = field + self.kind.offsets[name]
            kernels.move_bits(field, blocks, moves)


class _Field(Tensor):
    def __init__(self, blocks: Tensor, kind: BlockType, name: str, dtype: DType, columns: int) -> None:
        super().__init__((*blocks.shape[:-1], columns), dtype, [blocks])
        self.stored, self.kind, self.name = blocks, kind, name

    def produce(self, row: int, column: int, out: Array) -> None:
        blocks = np.empty((len(out), self.stored.columns), U8)
        self.stored.read_into(blocks, row)
        blocks = blocks.reshape(-1, self.kind.nbytes)
        found = np.zeros((len(out), self.columns), self.dtype)
        field = found.view(U8).reshape(len(blocks), -1)
        kernels.move_bits(blocks, field, self.kind.moves[self.name][:, [2, 3, 0, 1, 4, 5]].copy())
        field -= self.kind.offsets.get(self.name, 0)
        out[...] = found[:, column : column + out.shape[1]]


class Decoded(Tensor):
    """The values that blocks stand for, which are exact only in fp32.

    The commonest types have C kernels. The `gguf` package, some twenty times slower, does the others.
    """

    unchecked = True

    def __init__(self, blocks: Tensor, name: str, values: int, nbytes: int) -> None:
        super().__init__((*blocks.shape[:-1], blocks.shape[-1] // nbytes * values), F32, [blocks])
        self.stored, self.name, self.values, self.block_size = blocks, name, values, nbytes

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(column, self.values)
        count = ceil_div(column + out.shape[1], self.values) - first
        with scratch((len(out), count * self.block_size), U8) as blocks:
            self.stored.read_into(blocks, row, first * self.block_size)
            if count * self.values == out.shape[1] and out.flags.aligned:
                return kernels.decode_blocks(self.name, blocks, out)
            with scratch((len(out), count * self.values), F32) as whole_blocks:
                kernels.decode_blocks(self.name, blocks, whole_blocks)
                out[...] = whole_blocks[:, skipped : skipped + out.shape[1]]


def block_size(number: int) -> tuple[str, int, int] | None:
    """A type's name, and the values and bytes in one of its blocks. None if it cannot be decoded."""
    if kind := _BY_NUMBER.get(number):
        return kind.name, kind.values, kind.nbytes
    import gguf

    try:
        named = gguf.GGMLQuantizationType(number)
        values, nbytes = gguf.GGML_QUANT_SIZES[named]
        gguf.dequantize(np.zeros(nbytes, U8), named)
    except (ValueError, NotImplementedError):
        return None
    return named.name, values, nbytes


def from_blocks(blocks: Tensor, number: int) -> Tensor:
    """The weights of a type that `block_size` knows. They are a `QuantizedTensor` if its grid is known too."""
    size, kind = block_size(number), _BY_NUMBER.get(number)
    assert size
    decoded = Decoded(blocks, *size)
    if kind is None:
        return decoded
    found = from_fields(kind.grid, decoded.columns, lambda *field: _Field(blocks, kind, *field))
    quantized = replace(found, scheme=kind.scheme)
    quantized.decoded = decoded
    return quantized


def type_name(tensor: Readable) -> str | None:
    """The block type that `from_blocks` read a tensor from, if it did."""
    decoded = tensor.decoded if isinstance(tensor, QuantizedTensor) else tensor
    return decoded.name if isinstance(decoded, Decoded) else None
