"""Small integers packed into bytes and words, and taken out of them again."""

from __future__ import annotations

import numpy as np

from ...common.arithmetic import ceil_div
from ...tensors import kernels
from ...tensors.compose import Joined, concat
from ...tensors.dtypes import I8, U8, Array, DType
from ...tensors.scratch import scratch
from ...tensors.tensor import Recoded, Slice, Tensor


def shifted(codes: Tensor, addend: int, dtype: DType) -> Tensor:
    """One-byte codes plus `addend`, modulo 256, as signed or unsigned bytes."""
    return Recoded(codes, dtype, lambda block: (block.view(U8) + np.uint8(addend % 256)).view(dtype))


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    """The same bits, as another dtype of the same width."""
    return tensor if tensor.dtype == dtype else Recoded(tensor, dtype, lambda block: block.view(dtype))


class _Fields(Tensor):
    def __init__(self, words: Tensor, bits: int) -> None:
        super().__init__((words.rows, words.columns * words.dtype.itemsize * 8 // bits), U8, [words])
        self.words, self.bits = words, bits

    def produce(self, row: int, column: int, out: Array) -> None:
        bits, width = self.bits, out.shape[1]
        run = 8 * self.words.dtype.itemsize  # So many fields fill exactly `bits` words.
        first, skipped = divmod(column, run)
        stop = min(ceil_div(column + width, run) * bits, self.words.columns)
        with scratch((len(out), stop - first * bits), self.words.dtype) as words:
            self.words.read_into(words, row, first * bits)
            out[...] = _unpack(words.view(U8), bits)[:, skipped : skipped + width]


def _unpack(raw: Array, bits: int) -> Array:
    if bits == 8:
        return raw
    if bits == 4:
        return kernels.split_nibbles(raw, run=1)
    stream = np.unpackbits(raw, axis=1, bitorder="little")
    stream = stream[:, : stream.shape[1] // bits * bits].reshape(len(raw), -1, bits)
    fields = stream[:, :, 0].copy()
    for bit in range(1, bits):
        fields |= stream[:, :, bit] << bit
    return fields


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned integers in each row of words, from the lowest bits up. Those of 3 bits run across words."""
    return _Fields(words, bits)


class _Words(Tensor):
    def __init__(self, fields: Tensor, bits: int, dtype: DType) -> None:
        super().__init__((fields.rows, ceil_div(fields.columns * bits, 8 * dtype.itemsize)), dtype, [fields])
        self.fields, self.bits = fields, bits

    def produce(self, row: int, column: int, out: Array) -> None:
        bits, run = self.bits, 8 * self.dtype.itemsize
        first, skipped = divmod(column, bits)
        with scratch((len(out), (ceil_div(column + out.shape[1], bits) - first) * run), U8) as fields:
            present = min(fields.shape[1], self.fields.columns - first * run)
            self.fields.read_into(fields[:, :present], row, first * run)
            fields[:, present:] = 0
            out[...] = _pack(fields, bits).view(self.dtype)[:, skipped : skipped + out.shape[1]]


def _pack(fields: Array, bits: int) -> Array:
    if bits == 8:
        return fields
    if bits == 4:
        pairs = fields.view(np.uint16)
        return np.asarray(pairs | pairs >> 4).astype(U8)
    stream = np.unpackbits(fields[:, :, None], axis=2, count=bits, bitorder="little")
    return np.packbits(stream.reshape(len(fields), -1), axis=1, bitorder="little")


def pack_fields(fields: Tensor, bits: int, dtype: DType = U8) -> Tensor:
    """The inverse of `unpack_fields`. Zeros fill up the last word of a row."""
    return _stored_words(fields, bits, dtype) or _Words(fields, bits, dtype)


def _stored_words(fields: Tensor, bits: int, dtype: DType) -> Tensor | None:
    """The very words that `fields` were unpacked from, if those were since cut and joined only between words."""
    word_bits = 8 * dtype.itemsize
    if len(fields.shape) != 2 or fields.columns * bits % word_bits:
        return None
    if isinstance(fields, _Fields):
        return fields.words if (fields.bits, fields.words.dtype) == (bits, dtype) else None
    if isinstance(fields, Joined):
        found = (_stored_words(part, bits, dtype) for part in fields.parts)
        parts = [words.reshape(words.rows, words.columns) for words in found if words]
        return concat(parts, fields.axis) if len(parts) == len(fields.parts) else None
    if isinstance(fields, Slice) and not fields.column * bits % word_bits:
        words = _stored_words(fields.parent, bits, dtype)
        shape = fields.rows, fields.columns * bits // word_bits
        return words and Slice(words, fields.row, fields.column * bits // word_bits, shape)
    return None


class _RowPairs(Tensor):
    def __init__(self, values: Tensor) -> None:
        super().__init__((values.rows // 2, values.columns), I8, [values])
        self.values = values

    def produce(self, row: int, column: int, out: Array) -> None:
        with scratch((2 * len(out), out.shape[1]), I8) as values:
            self.values.read_into(values, 2 * row, column)
            values[::2] &= 15
            np.multiply(values[1::2], 16, out=out)
            out |= values[::2]


def pack_int4(values: Tensor) -> Tensor:
    """I8 [out / 2, in], with row 2r in the low nibbles of row r and row 2r + 1 in the high ones."""
    if len(values.shape) != 2 or values.rows % 2:
        raise ValueError(f"cannot pair the rows of {values}")
    return _RowPairs(values)


class _UnpairedRows(Tensor):
    def __init__(self, packed: Tensor) -> None:
        super().__init__((2 * packed.rows, packed.columns), I8, [packed])
        self.packed = packed

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(row, 2)
        with scratch(((skipped + len(out) + 1) // 2, 2, out.shape[1]), I8) as pairs:
            self.packed.read_into(pairs[:, 1], first, column)
            np.multiply(pairs[:, 1].view(U8), 16, out=pairs[:, 0].view(U8))
            np.right_shift(pairs.reshape(-1, out.shape[1])[skipped : skipped + len(out)], 4, out=out)


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    return _UnpairedRows(packed)
