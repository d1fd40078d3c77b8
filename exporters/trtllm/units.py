"""The sets of matrices that TensorRT-LLM quantises as one, and which of them the user leaves out."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...canonical.config import Config
from ...canonical.parts.tensor_spec import TensorSpec
from ...common.errors import InputError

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

    def by_expert(self) -> list[list[TensorSpec]]:
        """The matrices that are fused, and so share a scale. A dense unit is one such set."""
        sets = defaultdict(list)
        for spec in self.specs:
            sets[spec.expert].append(spec)
        return list(sets.values())

    def answers_to(self, pattern: str) -> bool:
        """By the builder's name, or by that which a Llama has in Hugging Face, or by any module above either."""
        names = [*self.builder_names]
        for spec in self.specs:
            parts = spec.name.removesuffix(".weight").split(".")
            names.append(".".join(["model", *(_IN_HUGGING_FACE.get(part, part) for part in parts)]) + "_proj")
        return any(fnmatch.fnmatchcase(name, each) for name in names for each in (pattern, f"{pattern}.*"))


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


def excluded_by(patterns: Sequence[str], config: Config) -> tuple[str, ...]:
    """The builder's names for what --quant-exclude names."""
    units, names = units_of(config) if patterns else [], []
    for pattern in patterns:
        found = [name for unit in units if unit.answers_to(pattern) for name in unit.builder_names]
        if not found:
            raise InputError(
                f"--quant-exclude {pattern} matches none of the modules that are quantised, which have names such as "
                "model.layers.0.mlp.down_proj and transformer.layers.0.mlp.proj. Correct it, or leave it out."
            )
        names += found
    return tuple(dict.fromkeys(names))
