"""bitsandbytes: 4-bit codes into a table (NF4 or FP4) with a scale for each block, and int8 with one for each row."""

from __future__ import annotations

import math

from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, count, list_of, number
from ...tensors.compose import pad
from ...tensors.dtypes import F32, FLOATS, I8, U8
from ...tensors.packing import Recoded, pack_fields, unpack_fields
from ...tensors.quantized import Parts, Quantized, repeat_rows
from ...tensors.regrid import nearest_codes, round_like
from ...tensors.stored import Stored as StoredTensor
from ...tensors.tensor import Tensor
from ..text import parse_json
from .module import Module, Stored, misfit, module_of, take

_STATE = ".quant_state.bitsandbytes__"
_LONGEST_STATE = 4096


def take_bitsandbytes(raw: Stored) -> dict[str, Module]:
    """Remove the tensors of each such module from `raw`."""
    modules = {}
    for name in list(raw):
        if _STATE in name:
            weight = name.partition(_STATE)[0]
            modules[weight] = _four_bits(raw, weight, _read_state(raw.pop(name)))
        elif name.endswith(".SCB"):
            modules[name.removesuffix("SCB") + "weight"] = _int8(raw, name.removesuffix(".SCB"))
    return modules


def _int8(raw: Stored, module: str) -> Module:
    codes = take(raw, f"{module}.weight", [I8])
    peaks = take(raw, f"{module}.SCB", FLOATS, (codes.rows,))
    if (layout := raw.pop(f"{module}.weight_format", None)) and layout.numpy().any():
        raise UnsupportedError(f"{codes.label} is in a GPU's own order. Save it again with a newer bitsandbytes.")

    def pack(new: Parts) -> Stored:
        new_peaks = new.scales.map(lambda scale: scale * 127).reshape(*peaks.shape)
        return {f"{module}.weight": new.codes, f"{module}.SCB": new_peaks}

    scales = peaks.map(lambda peak: peak / 127).reshape(codes.rows, 1)
    return module_of(Parts("bnb-int8", codes, scales, codes.columns), pack, is_out_by_in=True)


def _read_state(tensor: Tensor) -> Fields:
    if tensor.dtype != U8 or tensor.size > _LONGEST_STATE:
        raise misfit(tensor, "a short text")
    return Fields(parse_json(tensor.numpy().tobytes(), tensor.label), tensor.label)


def _four_bits(raw: Stored, name: str, state: Fields) -> Module:
    """The blocks run through the flattened matrix, and the first of two codes is the high half of its byte."""
    shape, block = state.get("shape", list_of(count)), state.get("blocksize", count)
    if len(shape) != 2 or shape[1] % 2 or math.prod(shape) % block:
        raise UnsupportedError(f"{state.origin} describes a weight of {list(shape)}, which is not in whole blocks.")
    rows, columns = shape
    if name not in raw:
        raise InputError(f"{state.origin} has no {name} beside it. Fetch the whole checkpoint.")
    stored, blocks = raw.pop(name), rows * columns // block
    packed = _as_bytes(stored, rows, columns // 2)
    levels = take(raw, f"{name}.quant_map", FLOATS, (16,))
    scales = _NestedScales(raw, name, state, blocks) if "nested_offset" in state else _Scales(raw, name, blocks)

    def parts_with(peaks: Tensor) -> Parts:
        group = math.gcd(columns, block)
        grid = repeat_rows(peaks, block // group, rows * columns // group).reshape(rows, columns // group)
        return Parts("bnb-4bit", unpack_fields(_swapped(packed), 4), grid, group, bits=4, levels=levels)

    def store(matrix: Tensor, peak: Tensor) -> Stored:
        by_block = matrix.reshape(blocks, block)
        form = Parts("bnb-4bit", by_block, scales.peaks.reshape(blocks, 1), block, bits=4, levels=levels)
        changed, peaks = scales.store(round_like(form, by_block, peak).scales.reshape(blocks), peak)
        codes = _swapped(pack_fields(nearest_codes(parts_with(peaks), matrix), 4))
        return changed | {name: codes.reshape(rows * columns // 2, 1)}

    return Module("bnb-4bit", Quantized(parts_with(scales.peaks)), store, is_out_by_in=True)


def _as_bytes(stored: Tensor, rows: int, columns: int) -> Tensor:
    """For FSDP the same bytes may be stored under the name of a float dtype."""
    if stored.nbytes != rows * columns or not (stored.dtype == U8 or isinstance(stored, StoredTensor)):
        raise misfit(stored, f"{rows * columns:,} bytes")
    if stored.dtype != U8 and isinstance(stored, StoredTensor):
        stored.unchecked = False  # As floats, some of these bytes are NaN.
        return stored.retyped((rows, columns), U8)
    return stored.reshape(rows, columns)


def _swapped(packed: Tensor) -> Tensor:
    return Recoded(packed, U8, lambda pairs: pairs << 4 | pairs >> 4)


class _Scales:
    def __init__(self, raw: Stored, name: str, blocks: int) -> None:
        self._name = name
        self.peaks = take(raw, f"{name}.absmax", FLOATS, (blocks,)).reshape(blocks)

    def store(self, peaks: Tensor, peak: Tensor) -> tuple[Stored, Tensor]:
        """The stored form of other peaks, and what they then read as."""
        return {f"{self._name}.absmax": peaks}, peaks


class _NestedScales:
    """Double quantisation: the peaks, less their mean, are themselves 8-bit codes into a table."""

    def __init__(self, raw: Stored, name: str, state: Fields, blocks: int) -> None:
        self._name, self._blocks, self._offset = name, blocks, F32.type(state.get("nested_offset", number))
        run = state.get("nested_blocksize", count)
        runs = ceil_div(blocks, run)
        codes = pad(take(raw, f"{name}.absmax", [U8], (blocks,)).reshape(blocks), runs * run).reshape(runs, run)
        scales = take(raw, f"{name}.nested_absmax", FLOATS, (runs,)).reshape(runs, 1)
        levels = take(raw, f"{name}.nested_quant_map", FLOATS, (256,))
        self._parts = Parts("bnb-4bit", codes, scales, run, levels=levels)
        self.peaks = self._read(self._parts)

    def _read(self, parts: Parts) -> Tensor:
        offset = self._offset
        return Quantized(parts).map(lambda value: value + offset).reshape(parts.codes.size)[: self._blocks]

    def store(self, peaks: Tensor, peak: Tensor) -> tuple[Stored, Tensor]:
        offset, form = self._offset, self._parts
        centred = pad(peaks.map(lambda value: value - offset), form.codes.size).reshape(*form.codes.shape)
        new = round_like(form, centred, peak)
        codes, scales = new.codes.reshape(form.codes.size)[: self._blocks], new.scales.reshape(form.scales.size)
        return {f"{self._name}.absmax": codes, f"{self._name}.nested_absmax": scales}, self._read(new)
