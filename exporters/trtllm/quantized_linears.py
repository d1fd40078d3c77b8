"""The tensors that stand for the matrices of quantised layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ...canonical.model import DecoderModel
from ...quantization.conversion import convert
from ...quantization.grid import UINT4_MIDDLE
from ...quantization.packing.bit_fields import pack_fields, pack_int4, shifted
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.stage import quantize
from ...quantization.views import as_quantized
from ...tensors.compose import full, split, stack
from ...tensors.dtypes import F32, I8, Array
from ...tensors.measured import peak_of
from ...tensors.tensor import Recoded, Tensor
from ..schemes import kv_scales
from . import kept
from .choices import Choices
from .units import units_of

Shards = Sequence[Tensor]
Stored = dict[str, Shards]


class QuantizedLinears:
    def __init__(self, model: DecoderModel, tensors: Mapping[str, Tensor], choices: Choices) -> None:
        """`tensors` are the model's, with their rows in the order of the class."""
        self._quantization = quantization = choices.quantization
        self._ranks = choices.mapping
        self._dtype = choices.dtype
        self._kv_scales = kv_scales(model) if quantization.kv_cache else {}
        self._fused: dict[tuple[int, str], list[str]] = {}
        """By layer and module, the first matrix of each expert's set, or of the one dense set."""
        self._of_experts: set[str] = set()
        sets = []
        for unit in units_of(model.config) if quantization.is_stored else ():
            if unit.builder_names[0] not in quantization.excluded:
                own_sets = unit.by_expert(tensors)
                sets += own_sets
                self._fused[unit.layer, unit.module] = [fused[0].name for fused in own_sets]
                self._of_experts.update(spec.name for spec in unit.specs if unit.is_experts)
        scheme = quantization.scheme
        if scheme and quantization.is_int4_in_groups:
            scheme = replace(scheme, weights=replace(scheme.weights, columns=quantization.group))
        policy = kept.policy(sets) if quantization.is_kept else lambda linear: scheme
        self._weights = quantize(chain(*sets), policy, model.quantization.measurements, choices.rounding)
        for fused in sets if quantization.is_kept else ():
            whole = kept.joined(fused, self._weights)
            assert whole
            views = map(as_quantized, split(whole, [each.weight.rows for each in fused]))
            self._weights.update(zip((each.name for each in fused), filter(None, views), strict=True))

    def by_rows(self, name: str) -> dict[str, Tensor]:
        """What stands for a whole matrix and is cut as it is. Nothing, if the matrix stays in floats."""
        weight, quantization = self._weights.get(name), self._quantization
        if weight is None:
            return {}
        if quantization.is_int4_in_groups:
            return self._int4(weight, takes_zeros=name not in self._of_experts)
        if quantization.is_fp8_by_row:
            return {"weight": weight.codes, "per_channel_scale": weight.row_scales.astype(F32).reshape(weight.rows)}
        if isinstance(weight.scales, QuantizedTensor):
            return {"weight": pack_fields(weight.codes, 4), "weights_scaling_factor": weight.scales.codes}
        return {"weight": weight.codes}

    def _int4(self, source: QuantizedTensor, takes_zeros: bool) -> dict[str, Tensor]:
        weight = convert(source, replace(source.grid, rows=1, columns=self._quantization.group))
        assert weight
        codes = shifted(weight.codes, -UINT4_MIDDLE, I8) if weight.zeros else weight.codes
        stored = {"weight": pack_int4(codes), "weights_scaling_factor": weight.scales.astype(F32)}
        if self._quantization.has_zeros and takes_zeros:
            scales = weight.scales
            offsets = Recoded(weight.zeros, F32, _offsets, scales) if weight.zeros else full(scales.shape, 0, F32)
            stored["zero"] = offsets.astype(self._dtype)
        return stored

    def completed(self, layer: int, module: str, linear: Stored) -> Stored:
        """The ranks' shares of a linear layer, with what is not cut as its matrix is."""
        names = self._fused.get((layer, "mlp.fc" if module == "mlp.gate" else module))
        if names is None:
            return linear
        fused, quantization, tp = [self._weights[name] for name in names], self._quantization, self._ranks.tp
        more: dict[str, Shards] = {}
        if quantization.scheme and quantization.scheme.needs_data:
            more["activation_scaling_factor"] = [peak_of([each.input_scales[0] for each in fused]).reshape(1)] * tp
            scales = [scale.astype(F32).reshape(1) for each in fused if (scale := each.tensor_scale)]
            scale_name = "weights_scaling_factor_2" if quantization.is_fp4 else "weights_scaling_factor"
            more[scale_name] = self._of_own_experts(scales) if names[0] in self._of_experts else scales * tp
        if quantization.is_int4_in_groups:
            more["prequant_scaling_factor"] = self._input_factors(fused[0], linear["weight"][0].columns)
        if "zero" in linear:
            more["zero"] = [share.T for share in linear["zero"]]
        return linear | more

    def _of_own_experts(self, scales: Sequence[Tensor]) -> Shards:
        """Neighbouring ranks hold different groups of experts."""
        return split(stack(scales), self._ranks.moe_ep) * self._ranks.moe_tp

    def _input_factors(self, weight: QuantizedTensor, columns: int) -> Shards:
        """AWQ's factors on the inputs of each rank's matrix. Plain rounding leaves them at 1."""
        if not weight.input_factors:
            return [full((columns,), 1, self._dtype)] * self._ranks.tp
        shares = split(weight.input_factors[0].astype(self._dtype), weight.columns // columns)
        return [shares[rank * len(shares) // self._ranks.tp] for rank in range(self._ranks.tp)]

    def kv_scale(self, layer: int) -> Tensor:
        """Keys and values have one scale."""
        return peak_of(self._kv_scales[layer]).reshape(1) if layer in self._kv_scales else full((1,), 1, F32)


def _offsets(zero_points: Array, scales: Array) -> Array:
    """The layer computes (code - 8) * scale + offset, so an offset stands for a zero point."""
    return np.asarray((UINT4_MIDDLE - zero_points.astype(F32)) * scales.astype(F32))
