"""One rank's file, and the forms in which it stores a matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.parts.tensor_spec import Shape
from ...common.errors import InputError, UnsupportedError
from ...quantization.grid import FP8, INT4, UINT4, UINT4_MIDDLE, Grid, grid_of
from ...quantization.packing.bit_fields import shifted, unpack_fields, unpack_int4
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import FP8_TENSOR, NVFP4, SCHEMES
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ...tensors.compose import split
from ...tensors.dtypes import E4M3, F32, I8, U8, Array
from ...tensors.stored import Stored
from ...tensors.tensor import Recoded, Tensor
from ..common.inventory import Inventory
from .config import Checkpoint

_TABLES = ("rotary_inv_freq", "embed_positions", "long_rope_", "mscale", "kv_cache_rcp_scaling_factor")
"""What NVIDIA's writer saves although the loader computes it."""


class Rank:
    def __init__(self, file: Location, checkpoint: Checkpoint) -> None:
        stored = read_safetensors(file).tensors
        weights = {name: tensor for name, tensor in stored.items() if not name.rpartition(".")[2].startswith(_TABLES)}
        self.inventory = Inventory(weights, str(file))
        self.is_calibrated = False
        self._dtype, self._quantization = checkpoint.dtype, checkpoint.quantization

    def plain(self, name: str, *shape: int) -> Tensor:
        return self.inventory.claim(name, shape, [self._dtype])

    def scales(self, name: str, *shape: int) -> Tensor:
        """The loader takes a scalar for shape [1]."""
        stored = self.inventory.peek(name)
        return self.inventory.claim(name, () if shape == (1,) and stored and not stored.shape else shape, [F32])

    def matrix(self, module: str, *shape: int) -> Tensor:
        """The weight of a layer's linear module, which reads as floats."""
        name, scheme = f"{module}.weight", self._quantization.scheme_of(module)
        if scheme in ("W8A16", "W4A16") and (stored := self.inventory.peek(name)) and stored.dtype == I8:
            raise UnsupportedError(
                f"Tensor {name} in {self.inventory.origin} is packed for the GPU that converted it, and nothing "
                "records which. Use the unquantised model."
            )
        if scheme == "W4A16_AWQ":
            return self._int4(module, *shape)
        if scheme == "NVFP4":
            return self._nvfp4(module, *shape)
        if scheme == "FP8":
            return self._per_tensor(module, self._fp8(name, shape), 1)[0]
        if scheme == "FP8_PER_CHANNEL_PER_TOKEN":
            scales = self.scales(f"{module}.per_channel_scale", shape[0]).reshape(shape[0], 1)
            return QuantizedTensor(Grid(FP8), self._fp8(name, shape), scales, scheme=SCHEMES["fp8"])
        return self.plain(name, *shape)

    def experts(self, module: str, count: int, rows: int, columns: int) -> list[Tensor]:
        """The matrices of a stack of experts, which are quantised as one module."""
        scheme, shape = self._quantization.scheme_of(module.rpartition(".")[0]), (count, rows, columns)
        if scheme == "W4A16_AWQ":
            return split(self._int4(module, rows, columns, count), count)
        if scheme == "FP8":
            codes = self._fp8(f"{module}.weight", shape)
            return self._per_tensor(module, codes.reshape(count * rows, columns), count, 1)
        stack = self.matrix(module, *shape) if scheme else self.plain(f"{module}.weight", *shape)
        return [stack[index] for index in range(count)]

    def _per_tensor(self, module: str, codes: Tensor, *shape: int) -> list[Tensor]:
        """Matrices end to end, with a scale for each."""
        inputs = (self.scales(f"{module}.activation_scaling_factor", 1),)
        scales = split(self.scales(f"{module}.weights_scaling_factor", *shape).reshape(shape[0], 1), shape[0])
        return [
            QuantizedTensor(FP8_TENSOR, each, scale, scheme=SCHEMES["fp8-static"], input_scales=inputs)
            for each, scale in zip(split(codes, shape[0]), scales, strict=True)
        ]

    def _nvfp4(self, module: str, rows: int, columns: int) -> Tensor:
        if columns % 16:
            raise InputError(f"{self.inventory.origin}: {module} has {columns} columns, and NVFP4 needs groups of 16.")
        codes = unpack_fields(self.inventory.claim(f"{module}.weight", (rows, columns // 2), [U8]), 4)
        scale_codes = self._fp8(f"{module}.weights_scaling_factor", (rows, columns // 16))
        scales = QuantizedTensor(
            FP8_TENSOR, scale_codes, self.scales(f"{module}.weights_scaling_factor_2", 1).reshape(1, 1)
        )
        inputs = (self.scales(f"{module}.activation_scaling_factor", 1),)
        return QuantizedTensor(NVFP4, codes, scales, scheme=SCHEMES["nvfp4"], input_scales=inputs)

    def _fp8(self, name: str, shape: Shape) -> Tensor:
        """The loader also takes the same bits under the name of int8."""
        values = self.inventory.claim(name, shape, [E4M3, I8])
        assert isinstance(values, Stored)
        return values.retyped(shape, E4M3)

    def _int4(self, module: str, rows: int, columns: int, *stacked: int) -> Tensor:
        """Stacked matrices come back end to end."""
        group = self._quantization.group
        if group < 1 or rows % 2 or columns % group:
            raise InputError(
                f"{self.inventory.origin}: {module} is {rows} x {columns}, which cannot be packed in pairs of rows "
                f"and groups of {group}. Correct quantization.group_size, or export with another tp."
            )
        packed = self.inventory.claim(f"{module}.weight", (*stacked, rows // 2, columns), [I8])
        scales = self.scales(f"{module}.weights_scaling_factor", *stacked, rows, columns // group)
        codes = unpack_int4(packed.reshape(packed.rows, columns))
        scales = scales.reshape(codes.rows, columns // group)
        weight = QuantizedTensor(grid_of(INT4, 1, group), codes, scales, scheme=SCHEMES["int4-group"])
        if self._quantization.has_zeros and not stacked:
            offsets = self.plain(f"{module}.zero", columns // group, rows).T
            zeros = Recoded(offsets, F32, _zero_points, scales)
            zeros.unchecked = True  # A scale may be 0.
            weight = replace(weight, grid=grid_of(UINT4, 1, group, F32, F32), codes=shifted(codes, 8, U8), zeros=zeros)
        if self._quantization.scales_inputs or stacked:  # Experts always have these factors.
            factors = self.plain(f"{module}.prequant_scaling_factor", columns)
            if (factors.numpy(F32) != 1).any():
                self.is_calibrated = True
                weight = replace(weight, input_factors=(factors,))
        return weight


def _zero_points(offsets: Array, scales: Array) -> Array:
    """The layer adds an offset to (code - 8) * scale. One that is a whole number of steps, rounded, counts as that."""
    with np.errstate(all="ignore"):
        steps = np.where(offsets == 0, 0, offsets.astype(F32) / scales)
        is_whole = (np.rint(steps) * scales).astype(offsets.dtype) == offsets
    return UINT4_MIDDLE - np.where(is_whole, np.rint(steps), steps)
