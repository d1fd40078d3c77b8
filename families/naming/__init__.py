"""How a kind of checkpoint names and arranges a model's tensors, in both directions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...canonical.config import Config
from ...canonical.parts.tensor_spec import TensorSpec, layer_prefix
from ...common.errors import UnsupportedError
from .slot import Slot
from .slots import Group, Slots
from .steps import OneHead, StackExperts, Step

__all__ = ["QKV", "Naming", "Slot", "Slots"]

QKV = ("attn.q", "attn.k", "attn.v")


@dataclass(frozen=True)
class Naming:
    modules: Mapping[str, str]
    """The checkpoint's name for each canonical module; within a layer, what follows the layer's prefix.

    ".weight" or ".bias" is added to it, unless the key has that ending itself, as for a bare parameter.
    Modules that are given the same name are fused by rows. Experts are "mlp.experts.gate" and so on: their name has an
    `{expert}`, or else is that of one tensor that stacks them all. `{end}` is the number after the last layer's.
    A name with a `{head}` stands for one tensor for each attention head.
    """
    base: str = "model."
    """Starts every name but the head's, except in a model that was saved without its head."""
    layer: str = "layers.{}."
    first_layer: int = 0
    steps: Sequence[Step] = ()
    """What is done to the fused tensors, in this order, to store them. Each step picks the tensors that it is for."""
    buffers: str = r"rotary_emb\.\w+|position_ids"
    """A pattern for the last components of names that hold no weights."""
    left_out: str | None = None
    """A pattern for the start of names that belong to something other than the language model."""
    fused_order: Sequence[str] = ()
    """Canonical modules in the order in which they are fused, where that is not the model's: q, k, v and gate, up."""
    adapt: Callable[[Naming, Config], Naming] | None = None
    """Changes this naming for one model, where names depend on its form."""

    def adapted(self, config: Config) -> Naming:
        return self.adapt(replace(self, adapt=None), config) if self.adapt else self

    def having(self, modules: Mapping[str, str], *steps: Step) -> Naming:
        """This naming with some modules added or renamed, and some steps added."""
        return replace(self, modules={**self.modules, **modules}, steps=(*self.steps, *steps))

    def is_buffer(self, name: str) -> bool:
        return re.search(rf"(^|\.)({self.buffers})$", name) is not None

    def is_left_out(self, name: str) -> bool:
        return self.left_out is not None and re.match(self.left_out, name) is not None

    def all_left_out(self, names: Iterable[str]) -> Iterable[str]:
        return filter(re.compile(self.left_out).match, names) if self.left_out is not None else ()

    def name_of(self, module: str, layer: int | None = None, kind: Literal["weight", "bias"] = "weight") -> str:
        """The name of one tensor, for a reader that must look at shapes before it has a config."""
        spec = TensorSpec(f"{module}.{kind}", layer, module, kind, shape=(), role="other")
        return self._prefix(layer) + self._rest(spec, end=None)

    def count_layers(self, names: Collection[str]) -> int:
        """How many layers, from the first on, have a weight among `names`."""
        modules = [module for module in self.modules if not module.endswith((".weight", ".bias"))]
        layers = 0
        while any(self.name_of(module, layers) in names for module in modules):
            layers += 1
        return layers

    def slots(self, config: Config) -> Slots:
        """Every tensor of a checkpoint of `config`, by its name there."""
        if self.adapt:
            return self.adapted(config).slots(config)
        groups, shared = [], {}
        for layer, specs in config.tensor_groups:
            if id(specs) not in shared:
                numbered = [spec._replace(layer=layer) for spec in specs]
                shared[id(specs)] = self._slots_of(numbered, end=self.first_layer + len(config.layers))
            groups.append(Group(layer, self._prefix(layer), shared[id(specs)]))
        return Slots(groups)

    def _slots_of(self, group: Sequence[TensorSpec], end: int) -> dict[str, Slot]:
        held: dict[str, list[TensorSpec]] = defaultdict(list)
        for spec in group:
            held[self._rest(spec, end)].append(spec)
        slots: dict[str, Slot] = {}
        for name, specs in held.items():
            if self.fused_order:
                specs.sort(key=self._place_when_fused)
            stacking = [StackExperts()] if self._is_stacked(specs[0]) else []
            taken = tuple(step for step in (*stacking, *self.steps) if step.applies(specs))
            if "{head}" in name:
                slots |= {name.format(head=h): Slot(specs, (*taken, OneHead(h))) for h in range(specs[0].heads)}
            else:
                slots[name] = Slot(specs, taken)
        return slots

    def _place_when_fused(self, spec: TensorSpec) -> tuple[int, int]:
        """Stacked experts stay apart. Modules that `fused_order` does not list come last."""
        order = self.fused_order
        return spec.expert or 0, order.index(spec.module) if spec.module in order else len(order)

    def _prefix(self, layer: int | None) -> str:
        return "" if layer is None else self.base + self.layer.format(self.first_layer + layer)

    def _rest(self, spec: TensorSpec, end: int | None) -> str:
        """What follows the `_prefix` in a stored name."""
        base = self.base if spec.layer is None and spec.module != "head" else ""
        return base + self._template(spec).format(expert=spec.expert, end=end, head="{head}")

    def _is_stacked(self, spec: TensorSpec) -> bool:
        return spec.expert is not None and "{expert}" not in self._template(spec)

    def _template(self, spec: TensorSpec) -> str:
        if whole := self.modules.get(f"{spec.module}.{spec.kind}"):
            return whole
        if spec.module not in self.modules:
            name = layer_prefix(spec.layer) + spec.name
            raise UnsupportedError(f"The names of this kind of checkpoint have no place for {name}.")
        stem = self.modules[spec.module]
        return stem if spec.expert is not None and "{expert}" not in stem else f"{stem}.{spec.kind}"
