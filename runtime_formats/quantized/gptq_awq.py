"""GPTQ and AWQ: integers packed into 32-bit words, with a scale and a zero point for each group of inputs."""

from __future__ import annotations

import numpy as np

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...quantization.grid import UINT4, Codes, grid_of
from ...quantization.packing.bit_fields import pack_fields, unpack_fields
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES
from ...tensors.dtypes import I32, U8, Array
from ...tensors.tensor import Recoded, Tensor
from .declaration import Packing
from .module import Module, Stored, misfit, module_of, take

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs lies."""


class _AwqFields(Tensor):
    """The 4-bit integers in each column of words, eight rows to a word."""

    def __init__(self, words: Tensor) -> None:
        super().__init__((8 * words.rows, words.columns), U8, [words])
        self.words = words

    def produce(self, row: int, column: int, out: Array) -> None:
        first, skipped = divmod(row, 8)
        words = self.words[first : ceil_div(row + len(out), 8), column : column + out.shape[1]].numpy()
        fields = np.empty((len(words), 8, out.shape[1]), U8)
        for index, nibble in enumerate(_AWQ_NIBBLES):
            fields[:, index] = words >> 4 * nibble
        np.bitwise_and(fields.reshape(-1, out.shape[1])[skipped : skipped + len(out)], 15, out=out)


def take_gptq_or_awq(raw: Stored, declared: Packing) -> dict[str, Module]:
    """Remove the tensors of each packed module from `raw`."""
    modules = [name.removesuffix(".qweight") for name in raw if name.endswith(".qweight")]
    return {f"{module}.weight": _module(raw, module, declared) for module in modules}


def _module(raw: Stored, module: str, declared: Packing) -> Module:
    names = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales")]
    words, zeros, scales = take(raw, names[0], [I32]), take(raw, names[1], [I32]), take(raw, names[2])
    if declared.name == "AWQ":
        weight = _awq(words, zeros, scales, declared)
    else:
        weight = _gptq(words, zeros, scales, raw.pop(f"{module}.g_idx", None), declared)

    def pack(new: QuantizedTensor) -> Stored:
        assert new.zeros
        bits = new.grid.codes.bits
        if declared.name == "AWQ":
            packed = _awq_words(new.codes), _awq_words(new.zeros)
        else:
            stored_zeros = _plus(new.zeros.T, 0 if declared.zeros == "plain" else -1, bits)
            packed = pack_fields(new.codes, bits, I32).T, pack_fields(stored_zeros, bits, I32)
        return dict(zip(names, (*packed, new.scales.T), strict=True))

    return module_of(weight, pack, is_out_by_in=True)


def _gptq(words: Tensor, zeros: Tensor, scales: Tensor, order: Tensor | None, declared: Packing) -> QuantizedTensor:
    """The width of a field comes from the shapes, since it may differ from module to module."""
    bits, spare = divmod(zeros.columns * 32, scales.columns)
    if bits not in (2, 3, 4, 8) or spare or zeros.rows != scales.rows:
        raise misfit(zeros, f"a zero point of 2, 3, 4 or 8 bits for each of {list(scales.shape)} scales")
    inputs, spare = divmod(words.rows * 32, bits)
    if spare or words.columns != scales.columns:
        raise misfit(words, f"whole {bits}-bit values for {scales.columns} outputs")
    if order is None and declared.reordered and scales.rows > 1:
        raise InputError(f"{words.label} has no g_idx, which desc_act calls for. Fetch the whole checkpoint.")
    if order is not None and (order.shape != (inputs,) or order.dtype.kind != "i"):
        raise misfit(order, f"the group of each of {inputs} inputs")
    group = _group_size(scales, inputs, declared, strict=order is None)
    grid = grid_of(Codes(U8, bits), 1, group, scales.dtype, U8)
    codes, zero_points = unpack_fields(words.T, bits), _zero_points(zeros, bits, declared).T
    return QuantizedTensor(grid, codes, scales.T, zero_points, order=order, scheme=SCHEMES["gptq"])


def _zero_points(words: Tensor, bits: int, declared: Packing) -> Tensor:
    if declared.zeros == "less-one-by-word" and bits != 3:
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
        return unpack_fields(Recoded(words, I32, lambda block: (block.view(np.uint32) + ones).view(I32)), bits)
    return _plus(unpack_fields(words, bits), 0 if declared.zeros == "plain" else 1, bits)


def _plus(fields: Tensor, addend: int, bits: int) -> Tensor:
    """Each field wraps by itself."""
    return Recoded(fields, U8, lambda block: (block + np.uint8(addend % 256)) & (2**bits - 1)) if addend else fields


def _awq(words: Tensor, zeros: Tensor, scales: Tensor, declared: Packing) -> QuantizedTensor:
    for packed, rows in ((words, words.rows), (zeros, scales.rows)):
        if (packed.rows, packed.columns * 8) != (rows, scales.columns):
            raise misfit(packed, f"{rows} rows of {scales.columns} 4-bit values")
    grid = grid_of(UINT4, 1, _group_size(scales, words.rows, declared), scales.dtype, U8)
    return QuantizedTensor(grid, _AwqFields(words.T), scales.T, _AwqFields(zeros.T), scheme=SCHEMES["awq"])


def _awq_words(fields: Tensor) -> Tensor:
    by_nibble = (np.arange(0, fields.rows, 8)[:, None] + np.argsort(_AWQ_NIBBLES)).ravel()
    return pack_fields(fields.take(by_nibble).T, 4, I32)


def _group_size(scales: Tensor, inputs: int, declared: Packing, strict: bool = True) -> int:
    """With a g_idx, a module's groups may have another size than the config's."""
    size = declared.group or inputs
    if scales.rows == ceil_div(inputs, size):
        return size
    if strict:
        raise misfit(scales, f"a row for every {size} of {inputs} inputs, as the config's group_size says")
    return ceil_div(inputs, scales.rows)
