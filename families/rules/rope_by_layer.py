"""Rules for models whose layers differ in their rope."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.rope import Rope
from ...common.errors import InputError
from ...common.fields import Fields, boolean, count, list_of
from .draft import Draft
from .rope import Rotary
from .rope_scaling import rope_parameters, write_scaling
from .window import FULL, SLIDING, Window


@dataclass(frozen=True)
class TwoRopes:
    """Windowed layers have a rope of their own, which transformers 4 cannot scale. `local_key` holds its base."""

    window: Window
    local_key: str

    def read(self, fields: Fields, draft: Draft) -> None:
        self.window.read(fields, draft)
        by_type, rotary = fields.section("rope_parameters"), Rotary()
        flat = [] if FULL in by_type or SLIDING in by_type else [by_type]
        full = rotary.rope(fields, [fields.section("rope_scaling"), by_type.section(FULL), *flat], "rope_theta", draft)
        local = rotary.rope(fields, [by_type.section(SLIDING)], self.local_key, draft)
        sliding = self.window.sliding_layers(fields, draft["layers"])
        draft["attention.rope"] = lambda layer: local if sliding[layer] else full

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions = [layer.attention for layer in config.layers]
        ropes = [attention.rope or Rope(1e4, attention.head_dim) for attention in attentions]
        sliding = [attention.window is not None for attention in attentions]
        if not any(sliding):  # A window as long as the context is none, and leaves only the rope to go by.
            highest = max(ropes, key=lambda rope: (rope.scaling is not None, rope.theta))
            sliding = [rope != highest for rope in ropes]
        by_kind = dict(zip(sliding, ropes, strict=True))
        full, local = by_kind.get(False, ropes[0]), by_kind.get(True, ropes[0])
        values = {
            **self.window.write(config),
            "layer_types": [SLIDING if each else FULL for each in sliding],
            "rope_theta": full.theta,
            "rope_scaling": write_scaling(full.scaling, config.context),
            self.local_key: local.theta,
            "rope_parameters": {
                FULL: rope_parameters(full, config.context),
                SLIDING: rope_parameters(local, config.context),
            },
        }
        if values["rope_theta"] != full.theta:  # One key cannot hold two bases.
            del values["rope_theta"]
        return values


@dataclass(frozen=True)
class RopeInWindowsOnly:
    """Only windowed layers have rope. It follows `Rotary`."""

    window: Window
    everywhere_without_window: bool = False
    """Whether all layers have rope if `sliding_window` is null. Otherwise none has."""

    def read(self, fields: Fields, draft: Draft) -> None:
        rope = draft["attention.rope"]
        if fields.raw("sliding_window") is None:
            draft["attention.rope"] = rope if self.everywhere_without_window else None
            return
        self.window.read(fields, draft)
        sliding = self.window.sliding_layers(fields, draft["layers"])
        draft["attention.rope"] = lambda layer: rope if sliding[layer] else None

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions = [layer.attention for layer in config.layers]
        if self.everywhere_without_window and all(each.rope and not each.window for each in attentions):
            return {"sliding_window": None, "layer_types": [FULL] * len(attentions)}
        return {**self.window.write(config), "layer_types": [SLIDING if each.rope else FULL for each in attentions]}


class RopeLayers:
    """`no_rope_layers`, which has a 1 for each layer that does have rope. It follows `Rotary`."""

    def read(self, fields: Fields, draft: Draft) -> None:
        rope, having = draft["attention.rope"], [has_rope(fields, layer) for layer in range(draft["layers"])]
        draft["attention.rope"] = lambda layer: rope if having[layer] else None

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"no_rope_layers": [int(layer.attention.rope is not None) for layer in config.layers]}


def has_rope(fields: Fields, layer: int) -> bool:
    interval = fields.get("no_rope_layer_interval", count, 4)
    listed = fields.get("no_rope_layers", list_of(boolean), ())
    if listed and layer >= len(listed):
        raise InputError(f"{fields.origin}: no_rope_layers ends before the last layer. Correct it with --set.")
    return listed[layer] if listed else (layer + 1) % interval != 0
