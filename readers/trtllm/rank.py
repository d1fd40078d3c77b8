"""One rank's file, and the forms in which it stores a matrix."""

from __future__ import annotations

from ...canonical.parts.tensor_spec import Shape
from ...common.errors import InputError, UnsupportedError
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ...tensors.compose import split
from ...tensors.dtypes import E4M3, F32, I8, Array
from ...tensors.quantize import dequantize, unpack_int4
from ...tensors.stored import Stored
from ...tensors.tensor import Tensor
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
        """The weight of a layer's linear module, with its scales multiplied in."""
        name, scheme = f"{module}.weight", self._quantization.scheme_of(module)
        if scheme in ("W8A16", "W4A16") and (stored := self.inventory.peek(name)) and stored.dtype == I8:
            raise UnsupportedError(
                f"Tensor {name} in {self.inventory.origin} is packed for the GPU that converted it, and nothing "
                "records which. Use the unquantised model."
            )
        if scheme == "W4A16_AWQ":
            return self._int4(module, *shape)
        if scheme == "FP8":
            self.scales(f"{module}.activation_scaling_factor", 1)
            return dequantize(self._fp8(name, shape), self.scales(f"{module}.weights_scaling_factor", 1), rows=shape[0])
        if scheme == "FP8_PER_CHANNEL_PER_TOKEN":
            return dequantize(self._fp8(name, shape), self.scales(f"{module}.per_channel_scale", shape[0]))
        return self.plain(name, *shape)

    def experts(self, module: str, count: int, rows: int, columns: int) -> list[Tensor]:
        """The matrices of a stack of experts."""
        if self._quantization.scheme_of(module) == "W4A16_AWQ":
            return split(self._int4(module, rows, columns, count), count)
        stack = self.matrix(module, count, rows, columns)
        return [stack[index] for index in range(count)]

    def _fp8(self, name: str, shape: Shape) -> Tensor:
        """The loader also takes the same bits under the name of int8."""
        values = self.inventory.claim(name, shape, [E4M3, I8])
        assert isinstance(values, Stored)
        return Stored(values.source, values.offset, shape, E4M3, name)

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
        weight = dequantize(unpack_int4(packed.reshape(packed.rows, columns)), scales, group)
        if not (self._quantization.scales_inputs or stacked):  # Experts always have these factors.
            return weight
        factors = self.plain(f"{module}.prequant_scaling_factor", columns)
        if (factors.numpy(F32) == 1).all():
            return weight
        self.is_calibrated = True
        return _Calibrated(weight, factors)


class _Calibrated(Tensor):
    """A matrix with AWQ's factors on its input multiplied into its columns."""

    def __init__(self, weight: Tensor, factors: Tensor) -> None:
        super().__init__(weight.shape, F32, [weight])
        self.weight, self.factors = weight, factors

    def produce(self, row: int, column: int, out: Array) -> None:
        self.weight.read_into(out, row, column)
        out *= self.factors[column : column + out.shape[1]].numpy(F32)
