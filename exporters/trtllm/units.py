"""The sets of matrices that TensorRT-LLM quantises as one, and which of them the user leaves out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.tensor_spec import TensorSpec
from ...quantization.policy import Linear, excluded_units
from ...tensors.tensor import Tensor

_IN_HUGGING_FACE = {"attn": "self_attn", "shared": "shared_expert"}


@dataclass(frozen=True)
class Unit:
    """Matrices with one input, which have one scale for it."""

    layer: int
    module: str
    """The builder's name within the layer. Where it has both `fc` and `gate`, it fuses them."""
    specs: Sequence[TensorSpec]

    @property
    def is_experts(self) -> bool:
        return self.specs[0].expert is not None

    @property
    def builder_names(self) -> tuple[str, ...]:
        """Those that `exclude_modules` must list to leave it in floats."""
        stem = f"transformer.layers.{self.layer}"
        if self.is_experts:
            return (f"{stem}.mlp",)
        gate = [f"{stem}.{self.module.removesuffix('fc')}gate"] if self.module.endswith("fc") else []
        return (f"{stem}.{self.module}", *gate)

    def by_expert(self, tensors: Mapping[str, Tensor]) -> list[list[Linear]]:
        """The matrices that are fused, and so share a scale. A dense unit is one such set."""
        sets, unit = defaultdict(list), self.builder_names[0]
        for spec in self.specs:
            key = self.layer, self.module, spec.expert
            sets[key].append(Linear(spec.name, tensors[spec.name], (spec.name,), key, unit))
        return list(sets.values())


def units_of(config: Config) -> list[Unit]:
    found = defaultdict(list)
    for spec in config.tensors():
        if spec.is_layer_matrix and spec.layer is not None:
            found[spec.layer, _module(spec)].append(spec)
    return [Unit(layer, module, specs) for (layer, module), specs in found.items()]


def _module(spec: TensorSpec) -> str:
    if spec.role != "mlp":
        return "attention.qkv" if spec.role in ("query", "key", "value") else "attention.dense"
    stem = "mlp.shared_expert" if spec.module.startswith("mlp.shared") else "mlp"
    return f"{stem}.{'proj' if spec.module.endswith('down') else 'fc'}"


def excluded_by(patterns: Sequence[str], model: DecoderModel) -> tuple[str, ...]:
    """The builder's names for what --quant-exclude names: in the builder's way, or in that of a Llama's folder."""
    units = units_of(model.config) if patterns else []
    linears = [
        Linear(_as_in_llama(each.name), each.weight, unit=each.unit, aliases=unit.builder_names)
        for unit in units
        for fused in unit.by_expert(model.tensors)
        for each in fused
    ]
    names = {unit.builder_names[0]: unit.builder_names for unit in units}
    return tuple(name for unit in excluded_units(linears, patterns) for name in names[unit])


def _as_in_llama(name: str) -> str:
    parts = name.removesuffix(".weight").split(".")
    return ".".join(["model", *(_IN_HUGGING_FACE.get(part, part) for part in parts)]) + "_proj"
