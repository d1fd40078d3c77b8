"""GPTQ and AWQ: integers packed into 32-bit words, with a scale and a zero point for each group of inputs."""

from __future__ import annotations

import numpy as np

from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError
from ...tensors import kernels
from ...tensors.dtypes import F32, FLOATS, U8, Array
from ...tensors.tensor import Tensor
from .declaration import Packing

I32 = np.dtype(np.int32)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs lies."""


class _Fields(Tensor):
    """The unsigned integers in each row of words, from the lowest bits up. Those of 3 bits run across words."""

    def __init__(self, words: Tensor, bits: int, addend: int = 0) -> None:
        super().__init__((words.rows, words.columns * 32 // bits), U8, [words])
        self.words, self.bits, self.addend = words, bits, addend

    def produce(self, row: int, column: int, out: Array) -> None:
        bits, (first, skipped) = self.bits, divmod(column, 32)
        stop = ceil_div(column + out.shape[1], 32)
        words = self.words[row : row + len(out), first * bits : stop * bits].numpy()
        units = (words.view(np.uint32) + np.uint32(self.addend)).view(U8)
        if bits == 3:
            units = units[:, ::3] | units[:, 1::3].astype(np.uint32) << 8 | units[:, 2::3].astype(np.uint32) << 16
        fields = np.empty((*units.shape, 8 if bits == 3 else 8 // bits), U8)
        for index in range(fields.shape[2]):
            fields[:, :, index] = units >> (index * bits) & (2**bits - 1)
        out[...] = fields.reshape(len(out), -1)[:, skipped : skipped + out.shape[1]]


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


class _Affine(Tensor):
    """scales[o, g] * (codes[o, i] - zeros[o, g]), where g is input i's entry in `groups`, or else i // `groups`."""

    unchecked = True

    def __init__(self, codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | int) -> None:
        super().__init__(codes.shape, F32, [codes])
        self.codes, self.zeros, self.scales, self.groups = codes, zeros, scales, groups

    def produce(self, row: int, column: int, out: Array) -> None:
        rows, groups = slice(row, row + len(out)), self._groups(column, column + out.shape[1])
        codes = self.codes[rows, column : column + len(groups)].numpy()
        zeros, scales = self.zeros[rows].numpy(F32), self.scales[rows].numpy(F32)
        kernels.dequantize(codes, groups, zeros, scales, out)

    def _groups(self, left: int, right: int) -> Array:
        if isinstance(self.groups, int):
            return np.arange(left, right) // self.groups
        groups = self.groups[left:right].numpy()
        if not 0 <= groups.min() <= groups.max() < self.scales.columns:
            raise InputError(f"{self.groups.label} names a group that has no scale. Download the file again.")
        return groups


def take_packed(raw: dict[str, Tensor], declared: Packing) -> dict[str, Tensor]:
    """Remove the tensors of each packed module from `raw`, and return its weight, as [out, in]."""
    weights = {}
    for module in [name.removesuffix(".qweight") for name in raw if name.endswith(".qweight")]:
        words, zeros, scales = (_take(raw, f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        if declared.name == "AWQ":
            weights[f"{module}.weight"] = _awq(words, zeros, scales, declared)
        else:
            weights[f"{module}.weight"] = _gptq(words, zeros, scales, raw.pop(f"{module}.g_idx", None), declared)
    return weights


def _take(raw: dict[str, Tensor], name: str) -> Tensor:
    if name not in raw:
        raise InputError(f"The checkpoint has a packed weight without its {name}. Fetch the whole checkpoint.")
    tensor, is_scale = raw.pop(name), name.endswith("scales")
    if len(tensor.shape) != 2 or not tensor.size or tensor.dtype not in (FLOATS if is_scale else {I32}):
        raise _misfit(tensor, f"a matrix of {'floats' if is_scale else 'int32 words'}")
    return tensor


def _gptq(words: Tensor, zeros: Tensor, scales: Tensor, order: Tensor | None, declared: Packing) -> Tensor:
    """The width of a field comes from the shapes, since it may differ from module to module."""
    bits, spare = divmod(zeros.columns * 32, scales.columns)
    if bits not in (2, 3, 4, 8) or spare or zeros.rows != scales.rows:
        raise _misfit(zeros, f"a zero point of 2, 3, 4 or 8 bits for each of {list(scales.shape)} scales")
    inputs, spare = divmod(words.rows * 32, bits)
    if spare or words.columns != scales.columns:
        raise _misfit(words, f"whole {bits}-bit values for {scales.columns} outputs")
    if order is None and declared.reordered and scales.rows > 1:
        raise InputError(f"{words.label} has no g_idx, which desc_act calls for. Fetch the whole checkpoint.")
    if order is not None and (order.shape != (inputs,) or order.dtype.kind != "i"):
        raise _misfit(order, f"the group of each of {inputs} inputs")
    groups = order or _group_size(scales, inputs, declared)
    return _Affine(_Fields(words.T, bits), _zero_points(zeros, bits, declared).T, scales.T, groups)


def _zero_points(words: Tensor, bits: int, declared: Packing) -> Tensor:
    if declared.zeros == "plain":
        return _Fields(words, bits)
    if declared.zeros == "less-one-by-word" and bits != 3:
        return _Fields(words, bits, addend=0xFFFFFFFF // (2**bits - 1))
    return _Fields(words, bits).map(lambda stored: (stored + 1) % 2**bits)


def _awq(words: Tensor, zeros: Tensor, scales: Tensor, declared: Packing) -> Tensor:
    for packed, rows in ((words, words.rows), (zeros, scales.rows)):
        if (packed.rows, packed.columns * 8) != (rows, scales.columns):
            raise _misfit(packed, f"{rows} rows of {scales.columns} 4-bit values")
    return _Affine(_AwqFields(words.T), _AwqFields(zeros.T), scales.T, _group_size(scales, words.rows, declared))


def _group_size(scales: Tensor, inputs: int, declared: Packing) -> int:
    size = declared.group or inputs
    if scales.rows != ceil_div(inputs, size):
        raise _misfit(scales, f"a row for every {size} of {inputs} inputs, as the config's group_size says")
    return size


def _misfit(tensor: Tensor, expected: str) -> InputError:
    return UnsupportedError(
        f"{tensor.label} is {tensor.dtype} {list(tensor.shape)}, but must be {expected}. "
        "It is damaged, or packed in another way: export from the unquantised model."
    )
