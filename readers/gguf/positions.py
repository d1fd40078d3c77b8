"""Which layers have what rope, window or ALiBi."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...canonical.parts.positions import Alibi, QueryTemperature
from ...canonical.parts.rope import Rope, YarnScaling, yarn_magnitude
from ...common.fields import boolean, integer, list_of, number
from ...families.rules import Draft
from .file import ModelFile
from .rope import original_context, read_rope


def rope(file: ModelFile, draft: Draft) -> None:
    draft["attention.rope"] = read_rope(file, draft.head_dim)


def rope_but_in_every_fourth(file: ModelFile, draft: Draft) -> None:
    found = read_rope(file, draft.head_dim)
    draft["attention.rope"] = lambda layer: found if (layer + 1) % 4 else None


def rope_pattern(file: ModelFile, draft: Draft) -> None:
    """Newer files list the layers that have rope."""
    if "attention.rope_pattern" in file.keys and (found := draft.get("attention.rope")):
        ropes = [found(layer) if callable(found) else found for layer in range(file.layers)]
        usual, turns = next(filter(None, ropes), None), file.by_layer("attention.rope_pattern")
        draft["attention.rope"] = lambda layer: (ropes[layer] or usual) if turns(layer) else None


@dataclass(frozen=True)
class LocalLayers:
    """Layers with a sliding window, which are all but the last of each period, and the rope of both kinds."""

    period: int
    ropes: Callable[[ModelFile, Rope], tuple[Rope | None, Rope | None]] = lambda file, rope: (rope, rope)
    """Those of the local layers and of the others."""
    usual_window: int = 0
    starts_local: bool = True
    """Otherwise it is the first layer of each period that has no window."""

    def __call__(self, file: ModelFile, draft: Draft) -> None:
        window = file.keys.get("attention.sliding_window", integer, self.usual_window)
        found = read_rope(file, draft.head_dim)
        if not window:
            draft["attention.rope"] = found
            return
        is_local, (local_rope, other_rope) = self._pattern(file), self.ropes(file, found)
        draft["attention.window"] = lambda layer: window if is_local(layer) else None
        draft["attention.rope"] = lambda layer: local_rope if is_local(layer) else other_rope

    def _pattern(self, file: ModelFile) -> Callable[[int], bool]:
        key = "attention.sliding_window_pattern"
        if isinstance(file.keys.raw(key), list):
            listed = file.keys.get(key, list_of(boolean))
            return lambda layer: layer < len(listed) and listed[layer]
        period = file.keys.get(key, integer, self.period)
        return lambda layer: period == 0 or (layer + self.starts_local) % period != 0


def local_rope_only(file: ModelFile, rope: Rope) -> tuple[Rope, None]:
    return rope, None


def local_rope_unscaled(file: ModelFile, rope: Rope) -> tuple[Rope, Rope]:
    return replace(rope, scaling=None), rope


def local_rope_of_its_own(file: ModelFile, rope: Rope) -> tuple[Rope, Rope]:
    return Rope(file.keys.get("rope.freq_base_swa", number, 1e4), rope.dims), rope


def local_rope_unscaled_with_its_base(file: ModelFile, rope: Rope) -> tuple[Rope, Rope]:
    return Rope(file.keys.get("rope.freq_base_swa", number, rope.theta), rope.dims), rope


def rope_and_temperature(file: ModelFile, draft: Draft) -> None:
    found = read_rope(file, draft.head_dim, has_betas=True)
    weight = file.switch("rope.scaling.yarn_log_multiplier")
    if weight and weight > 0 and isinstance(scaling := found.scaling, YarnScaling):
        magnitude = scaling.magnitude / yarn_magnitude(scaling.factor, weight)
        found = replace(found, scaling=replace(scaling, magnitude=magnitude))
    draft["attention.rope"] = found
    if strength := file.switch("attention.temperature_scale"):
        draft["attention.temperature"] = QueryTemperature(strength, original_context(file))


def optional_alibi(file: ModelFile, draft: Draft) -> None:
    if max_bias := file.switch("attention.max_alibi_bias"):
        draft["attention.alibi"] = Alibi(max_bias)


def exaone4_positions(file: ModelFile, draft: Draft) -> None:
    (LocalLayers(4, local_rope_only, 4096) if file.layers == 64 else rope)(file, draft)
