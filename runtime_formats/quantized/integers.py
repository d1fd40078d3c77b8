"""compressed-tensors' integers: signed bytes, or narrower fields that are made unsigned and packed into words."""

from __future__ import annotations

import numpy as np

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...quantization.grid import Codes, grid_of
from ...quantization.packing.bit_fields import pack_fields, shifted, unpack_fields
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES
from ...tensors.dtypes import I8, I32, U8
from ...tensors.tensor import Tensor
from .declaration import Declaration
from .fp8 import scale_grid
from .module import Module, Stored, misfit, module_of, take


def take_integers(raw: Stored, declared: Declaration) -> dict[str, Module]:
    """Remove the tensors of each such module from `raw`."""
    modules = {}
    for name, tensor in [each for each in raw.items() if each[1].dtype.kind == "i" or each[0].endswith("_packed")]:
        module, _, last = name.rpartition(".")
        is_plain = last == "weight" and tensor.dtype == I8 and f"{name}_scale" in raw
        if last == "weight_packed" or (is_plain and declared.integer_bits):
            modules[f"{module}.weight"] = _module(raw, name, declared)
    return modules


def _module(raw: Stored, name: str, declared: Declaration) -> Module:
    module, is_packed = name.rpartition(".")[0], name.endswith("packed")
    scales_name, zeros_name = f"{module}.weight_scale", f"{module}.weight_zero_point"
    stored = take(raw, name, [I32 if is_packed else I8])
    if scales_name not in raw:
        raise InputError(f"{stored.label} has no {scales_name}. Fetch the whole checkpoint.")
    scales = raw.pop(scales_name)
    bits, columns = _width(raw, module, stored, scales, declared) if is_packed else (8, stored.columns)
    middle = 2 ** (bits - 1)

    def unsigned(tensor: Tensor, count: int) -> Tensor:
        return unpack_fields(tensor, bits)[:, :count] if tensor.dtype == I32 else shifted(tensor, middle, U8)

    def packed(fields: Tensor, like: Tensor) -> Tensor:
        return pack_fields(fields, bits, I32) if like.dtype == I32 else shifted(fields, -middle, I8)

    codes = unsigned(stored, columns)
    grid, rows, group = scale_grid(codes, scales, declared)
    zeros, stored_zeros = None, raw.pop(zeros_name, None)
    if stored_zeros:  # Packed ones lie along the rows.
        height = ceil_div(grid.rows * bits, 32) if stored_zeros.dtype == I32 else grid.rows
        if stored_zeros.dtype not in (I8, I32) or stored_zeros.size != height * grid.columns or grid.rows != codes.rows:
            raise misfit(stored_zeros, f"a zero point for each of {list(grid.shape)} scales of rows or groups")
        zeros = unsigned(stored_zeros.reshape(height, grid.columns).T, grid.rows).T
    elif not declared.symmetric:
        raise InputError(f"{stored.label} has no {zeros_name}, which its config calls for. Fetch the whole checkpoint.")
    else:
        codes = shifted(codes, -middle, I8) if is_packed else stored
    order = take(raw, f"{module}.weight_g_idx", [I32], (columns,)) if f"{module}.weight_g_idx" in raw else None

    def pack(new: QuantizedTensor) -> Stored:
        fields = new.codes if new.zeros else shifted(new.codes, middle, U8)
        changed = {name: packed(fields, stored), scales_name: new.scales.reshape(*scales.shape)}
        if new.zeros and stored_zeros:
            changed[zeros_name] = packed(new.zeros.T, stored_zeros).T.reshape(*stored_zeros.shape)
        return changed

    form = grid_of(Codes(codes.dtype, bits), rows, group, scales.dtype, U8 if zeros else None)
    scheme = SCHEMES["int4-group" if bits <= 4 else "int8"]
    return module_of(QuantizedTensor(form, codes, grid, zeros, order=order, scheme=scheme), pack)


def _width(raw: Stored, module: str, words: Tensor, scales: Tensor, declared: Declaration) -> tuple[int, int]:
    """The bits of a field and the columns of the matrix. The stored shape is read only if the config leaves a doubt."""
    shape = take(raw, f"{module}.weight_shape", [I32, np.dtype(np.int64)], (2,))
    if len(declared.integer_bits) == len(declared.blocks) == 1 and scales.columns > 1:
        bits, columns = declared.integer_bits[0], scales.columns * declared.blocks[0][1]
        if bits * columns == 32 * words.columns:
            return bits, columns
    rows, columns = map(int, shape.numpy().ravel())
    fitting = [bits for bits in declared.integer_bits if ceil_div(columns * bits, 32) == words.columns]
    if rows != words.rows or len(fitting) != 1:
        raise misfit(words, f"{rows} x {columns} values of a width that the quantization_config states")
    return fitting[0], columns
