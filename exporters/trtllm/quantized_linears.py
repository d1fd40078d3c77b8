"""The tensors that stand for the matrices of quantised layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...canonical.model import Model
from ...tensors.compose import concat, full, split, stack
from ...tensors.dtypes import F32, I8, Array, DType
from ...tensors.packing import pack_fields, pack_int4, shifted
from ...tensors.quantize import quantize
from ...tensors.quantized import Parts, Quantized, repeat_rows
from ...tensors.quantized_views import parts_of
from ...tensors.tensor import Tensor
from ..schemes import kv_scales, round_fused
from .kept import fused_parts
from .mapping import Mapping as Ranks
from .quantization import Quantization
from .units import Unit, units_of

Shards = Sequence[Tensor]
Linear = dict[str, Shards]


class QuantizedLinears:
    def __init__(
        self, model: Model, tensors: Mapping[str, Tensor], quantization: Quantization, ranks: Ranks, dtype: DType
    ) -> None:
        """`tensors` are the model's, with their rows in the order of the class."""
        self._quantization, self._ranks, self._dtype = quantization, ranks, dtype
        self._kv_scales = kv_scales(model) if quantization.kv_cache else {}
        self._parts: dict[str, Parts] = {}
        self._units: dict[tuple[int, str], Unit] = {}
        self._of_experts: set[str] = set()
        for unit in units_of(model.config) if quantization.is_stored else ():
            if unit.builder_names[0] not in quantization.excluded:
                self._units[unit.layer, unit.module] = unit
                self._of_experts.update(spec.name for spec in unit.specs if unit.is_experts)
                for specs in unit.by_expert():
                    self._parts.update(self._rounded({spec.name: tensors[spec.name] for spec in specs}, model))

    def _rounded(self, matrices: Mapping[str, Tensor], model: Model) -> Iterator[tuple[str, Parts]]:
        scheme, group = self._quantization.scheme or "", self._quantization.group
        if self._quantization.is_kept:
            fused = fused_parts(list(matrices.values()))
            assert fused
            views = split(Quantized(fused), [matrix.rows for matrix in matrices.values()])
            yield from zip(matrices, filter(None, map(parts_of, views)), strict=True)
        elif scheme == "int4-group":
            for name, matrix in matrices.items():
                yield name, Parts(scheme, *quantize(matrix, "int4", group), group, bits=4)
        else:
            yield from round_fused(scheme, matrices, list(matrices), model).items()

    def by_rows(self, name: str) -> dict[str, Tensor]:
        """What stands for a whole matrix and is cut as it is. Nothing, if the matrix stays in floats."""
        parts, scheme = self._parts.get(name), self._quantization.scheme
        if parts is None:
            return {}
        if scheme == "fp8-static":
            return {"weight": parts.codes}
        if scheme == "fp8":
            return {"weight": parts.codes, "per_channel_scale": parts.row_scales.astype(F32).reshape(parts.codes.rows)}
        if scheme == "nvfp4":
            return {"weight": pack_fields(parts.codes, 4), "weights_scaling_factor": parts.scales}
        return self._int4(_regrouped(parts, self._quantization.group), takes_zeros=name not in self._of_experts)

    def _int4(self, parts: Parts, takes_zeros: bool) -> dict[str, Tensor]:
        codes = shifted(parts.codes, -8, I8) if parts.zeros else parts.codes
        stored = {"weight": pack_int4(codes), "weights_scaling_factor": parts.row_scales.astype(F32)}
        if self._quantization.has_zeros and takes_zeros:
            offsets = _Offsets(parts.zeros, parts.row_scales) if parts.zeros else full(parts.row_scales.shape, 0, F32)
            stored["zero"] = offsets.astype(self._dtype)
        return stored

    def completed(self, layer: int, module: str, linear: Linear) -> Linear:
        """The ranks' shares of a linear layer, with what is not cut as its matrix is."""
        unit = self._units.get((layer, "mlp.fc" if module == "mlp.gate" else module))
        if unit is None:
            return linear
        fused = [self._parts[specs[0].name] for specs in unit.by_expert()]
        scheme, tp, more = self._quantization.scheme, self._ranks.tp, dict[str, Shards]()
        if scheme in ("fp8-static", "nvfp4"):
            more["activation_scaling_factor"] = [_largest([each.input_scales[0] for each in fused])] * tp
        if scheme == "nvfp4":
            more["weights_scaling_factor_2"] = [_largest(fused[0].global_scales)] * tp
        if scheme == "fp8-static":
            scales = [each.scales[:1].astype(F32).reshape(1) for each in fused]
            more["weights_scaling_factor"] = self._of_own_experts(scales) if unit.is_experts else scales * tp
        if scheme == "int4-group":
            more["prequant_scaling_factor"] = self._input_factors(fused[0], linear["weight"][0].columns)
        if "zero" in linear:
            more["zero"] = [share.T for share in linear["zero"]]
        return linear | more

    def _of_own_experts(self, scales: Sequence[Tensor]) -> Shards:
        """Neighbouring ranks hold different groups of experts."""
        return split(stack(scales), self._ranks.moe_ep) * self._ranks.moe_tp

    def _input_factors(self, parts: Parts, columns: int) -> Shards:
        """AWQ's factors on the inputs of each rank's matrix. Plain rounding leaves them at 1."""
        if not parts.input_factors:
            return [full((columns,), 1, self._dtype)] * self._ranks.tp
        shares = split(parts.input_factors[0].astype(self._dtype), parts.codes.columns // columns)
        return [shares[rank * len(shares) // self._ranks.tp] for rank in range(self._ranks.tp)]

    def kv_scale(self, layer: int) -> Tensor:
        """Keys and values have one scale."""
        return _largest(self._kv_scales[layer]) if layer in self._kv_scales else full((1,), 1, F32)


def _regrouped(parts: Parts, group: int) -> Parts:
    """A group is exactly several smaller ones that have its scale."""
    rows, times = parts.codes.rows, parts.group // group

    def repeated(grid: Tensor) -> Tensor:
        each = repeat_rows(grid.reshape(grid.size), times, grid.size * times).reshape(rows, grid.columns * times)
        return each[:, : parts.codes.columns // group]

    if times == 1:
        return parts
    zeros = parts.zeros and repeated(parts.zeros)
    return replace(parts, scales=repeated(parts.row_scales), zeros=zeros, group=group, block_rows=1)


def _largest(numbers: Sequence[Tensor]) -> Tensor:
    return _Largest(concat([number.astype(F32).reshape(1) for number in numbers]))


class _Largest(Tensor):
    def __init__(self, numbers: Tensor) -> None:
        super().__init__((1,), F32, [numbers])
        self.numbers = numbers

    def produce(self, row: int, column: int, out: Array) -> None:
        out[...] = self.numbers.numpy().max()


class _Offsets(Tensor):
    """The layer computes (code - 8) * scale + offset, so this stands for a zero point."""

    def __init__(self, zero_points: Tensor, scales: Tensor) -> None:
        super().__init__(scales.shape, F32, [zero_points, scales])
        self.zero_points, self.scales = zero_points, scales

    def produce(self, row: int, column: int, out: Array) -> None:
        self.scales.read_into(out, row, column)
        out *= np.float32(8) - self.zero_points[row : row + len(out), column : column + out.shape[1]].numpy(F32)
