"""ModelOpt's int4, which it calls W4A16_AWQ: signed codes, two rows to a byte, and a scale for each group."""

from __future__ import annotations

from ...quantization.grid import INT4, grid_of
from ...quantization.packing.bit_fields import pack_int4, reinterpreted, unpack_int4
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES
from ...tensors.compose import full
from ...tensors.dtypes import I8, U8
from .module import Module, Stored, misfit, module_of, take


def take_modelopt_int4(raw: Stored) -> dict[str, Module]:
    """Remove the tensors of each such module from `raw`."""
    names = [name for name, tensor in raw.items() if name.endswith(".weight") and tensor.dtype in (U8, I8)]
    return {name: _module(raw, name) for name in names}


def _module(raw: Stored, name: str) -> Module:
    scales_name, factors_name = f"{name}_scale", f"{name.removesuffix('.weight')}.pre_quant_scale"
    packed, scales = take(raw, name, [U8, I8]), take(raw, scales_name)
    if scales.rows != 2 * packed.rows or packed.columns % scales.columns:
        raise misfit(scales, f"a scale for each group of a matrix of {[2 * packed.rows, packed.columns]}")
    factors = [take(raw, factors_name, shape=(packed.columns,))] if factors_name in raw else []

    def pack(new: QuantizedTensor) -> Stored:
        """The new matrix has AWQ's factors in its values."""
        ones = {factors_name: full(factors[0].shape, 1, factors[0].dtype)} if factors else {}
        return {name: reinterpreted(pack_int4(new.codes), packed.dtype), scales_name: new.scales, **ones}

    grid = grid_of(INT4, 1, packed.columns // scales.columns, scales.dtype)
    codes = unpack_int4(reinterpreted(packed, I8))
    flat = tuple(each.reshape(packed.columns) for each in factors)
    return module_of(QuantizedTensor(grid, codes, scales, scheme=SCHEMES["int4-group"], input_factors=flat), pack)
