"""bitsandbytes: 4-bit codes into a table (NF4 or FP4) with a scale for each block, and int8 with one for each row."""

from __future__ import annotations

import math

from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, count, list_of, number
from ...quantization.grid import INT8, Codes, Grid
from ...quantization.packing.bit_fields import pack_fields, unpack_fields
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES
from ...tensors.compose import repeat_rows
from ...tensors.dtypes import FLOATS, I8, U8
from ...tensors.stored import Stored as StoredTensor
from ...tensors.tensor import Recoded, Tensor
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

    def pack(new: QuantizedTensor) -> Stored:
        new_peaks = new.scales.map(lambda scale: scale * 127).reshape(*peaks.shape)
        return {f"{module}.weight": new.codes, f"{module}.SCB": new_peaks}

    scales = peaks.map(lambda peak: peak / 127).reshape(codes.rows, 1)
    return module_of(QuantizedTensor(Grid(INT8), codes, scales, scheme=SCHEMES["bnb-int8"]), pack, is_out_by_in=True)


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
    codes = unpack_fields(_swapped(packed), 4)
    table, scheme = Codes(U8, 4, take(raw, f"{name}.quant_map", FLOATS, (16,))), SCHEMES["bnb-4bit"]
    peaks = _peaks(raw, name, state, blocks)
    by_block = Grid(table, scales=peaks.grid if isinstance(peaks, QuantizedTensor) else peaks.dtype)

    def pack(new: QuantizedTensor) -> Stored:
        changed = {name: _swapped(pack_fields(new.codes, 4)).reshape(rows * columns // 2, 1)}
        if not isinstance(new.scales, QuantizedTensor):
            return changed | {f"{name}.absmax": new.scales.reshape(blocks)}
        nested = {"absmax": new.scales.codes, "nested_absmax": new.scales.scales}
        return changed | {f"{name}.{part}": tensor.reshape(tensor.size) for part, tensor in nested.items()}

    group = math.gcd(columns, block)
    scales = repeat_rows(peaks, block // group, rows * columns // group).reshape(rows, columns // group)
    weight = QuantizedTensor(Grid(table, columns=group), codes, scales, scheme=scheme)
    form = QuantizedTensor(by_block, codes.reshape(blocks, block), peaks, scheme=scheme)
    return Module(weight, form, pack, is_out_by_in=True, matrices=lambda other: [other.reshape(blocks, block)])


def _peaks(raw: Stored, name: str, state: Fields, blocks: int) -> Tensor:
    """A column of each block's peak. With double quantisation these, less their mean, are 8-bit codes into a table."""
    if "nested_offset" not in state:
        return take(raw, f"{name}.absmax", FLOATS, (blocks,)).reshape(blocks, 1)
    run = state.get("nested_blocksize", count)
    codes = take(raw, f"{name}.absmax", [U8], (blocks,)).reshape(blocks, 1)
    scales = take(raw, f"{name}.nested_absmax", FLOATS, (ceil_div(blocks, run),))
    table = Codes(U8, 8, take(raw, f"{name}.nested_quant_map", FLOATS, (256,)))
    grid = Grid(table, run, scales=scales.dtype, bias=state.get("nested_offset", number))
    return QuantizedTensor(grid, codes, scales.reshape(scales.size, 1))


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
