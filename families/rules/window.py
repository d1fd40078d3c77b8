"""The rules for sliding windows, and for `layer_types`, which tells the kinds of layers apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...common.errors import InputError, listing
from ...common.fields import Fields, boolean, count, list_of, text
from .draft import Draft

SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = "linear_attention"
_OLDER_WORDS = {"attention": FULL, "mamba": LINEAR}


def layer_types(fields: Fields, layers: int, *known: str) -> list[str] | None:
    return word_for_each_layer(fields, "layer_types", layers, *known)


def word_for_each_layer(fields: Fields, key: str, layers: int, *known: str) -> list[str] | None:
    stated = fields.get(key, list_of(text), None)
    if stated is None:
        return None
    types = [_OLDER_WORDS.get(word, word) for word in stated]
    if len(types) != layers or not set(types) <= set(known):
        raise InputError(
            f"{fields.origin}: {key} must say {' or '.join(known)} for each of the {layers} layers, but has "
            f"{len(types)} entries of {listing(sorted(set(stated)))}. Correct it, or override it with --set."
        )
    return types


def flag_for_each_layer(fields: Fields, key: str, layers: int) -> list[bool] | None:
    """A list of 0 and 1. It may go on through the layers that draft tokens."""
    stated = fields.get(key, list_of(boolean), None)
    if stated is not None and len(stated) < layers:
        raise InputError(f"{fields.origin}: {fields.prefix}{key} ends before the last layer. Correct it with --set.")
    return None if stated is None else list(stated[:layers])


def all_but_every(period: int, key: str | None = None) -> Callable[[Fields, int], bool]:
    """The pattern that leaves out the last layer of each period. `key` may state another period."""
    return lambda fields, layer: (layer + 1) % (fields.get(key, count, period) if key else period) != 0


@dataclass(frozen=True)
class Window:
    """`sliding_window`, on the layers that `layer_types` names, or else on those that `pattern` picks.

    Without a pattern it covers every layer, and only a family that is `listed` reads `layer_types`.
    """

    pattern: Callable[[Fields, int], bool] | None = None
    listed: bool = False
    switch: str | None = None
    """A key that must be true for the window to count."""

    def read(self, fields: Fields, draft: Draft) -> None:
        fields.raw("sliding_window")  # `--set` may name it, even while it is switched off.
        if self.switch is None or fields.get(self.switch, boolean, False):
            size = fields.get("sliding_window", count, None)
            sliding = self.sliding_layers(fields, draft["layers"])
            draft["attention.window"] = lambda layer: size if sliding[layer] else None

    def sliding_layers(self, fields: Fields, layers: int) -> list[bool]:
        types = layer_types(fields, layers, SLIDING, FULL) if self.pattern or self.listed else None
        if types is None:
            return [self.pattern is None or self.pattern(fields, layer) for layer in range(layers)]
        return [kind == SLIDING for kind in types]

    def write(self, config: Config) -> Mapping[str, Any]:
        windows = [layer.attention.window for layer in config.layers]
        size = next(filter(None, windows), None)
        values: dict[str, Any] = {"sliding_window": size}
        if self.switch:
            values[self.switch] = size is not None
        elif self.pattern:
            values["sliding_window"] = size or config.context  # transformers builds that mask even if no layer uses it
        if self.pattern:
            values["layer_types"] = [SLIDING if window else FULL for window in windows]
        return values
