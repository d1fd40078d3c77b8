"""The features of a model: each way in which it differs from a plain Llama, as its parts declare them.

An exporter lists the features that it expresses and is refused all others. Whatever no feature covers is refused by
all of them, so no exporter can overlook a field that was added after it was written.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..common.errors import InputError, UnsupportedError, listing, suggestion
from .config import Config
from .parts.base import FEATURES, Part

__all__ = ["FEATURES", "droppable", "features_of", "without"]


def features_of(config: Config) -> list[str]:
    """The names, in the order of `FEATURES`."""
    found = set()
    for part in config.walk():
        for what in _uncovered(part):
            raise UnsupportedError(
                f"No feature covers this model's {what}, so no target can tell whether it expresses it. "
                "Declare one in the part's FEATURES: see docs/internals/adding-a-family.md."
            )
        found |= {feature.name for feature in part.FEATURES if feature.is_in(part)}
    return [name for name in FEATURES if name in found]


def _uncovered(part: Part) -> Iterator[str]:
    kind = type(part).__name__
    if part.NEEDS_FEATURE and not any(each.field is None and each.when is None for each in part.FEATURES):
        yield kind
    for name, value in part.values().items():
        default = part.default_of(name)
        if value == default or name in part.FREE_FIELDS:
            continue
        features = [each for each in part.FEATURES if each.field == name]
        if isinstance(value, str):  # Each value of an enum needs its own.
            features = [each for each in features if each.value == value]
        is_size = default is dataclasses.MISSING and not isinstance(value, str | bool)
        if not features and not is_size:
            yield f"{kind}.{name} of {value}"


def droppable() -> list[str]:
    return [name for name, feature in FEATURES.items() if feature.droppable]


def without(config: Config, name: str) -> Config:
    """`config` with a droppable feature taken out."""
    if name not in FEATURES:
        raise InputError(f"--drop {name}: there is no such feature. {suggestion(name, droppable())}")
    feature = FEATURES[name]
    if not feature.droppable or feature.field is None:
        raise InputError(f"--drop {name}: the model would be useless without it. Droppable: {listing(droppable())}.")
    field = feature.field

    def dropped(part: Part) -> Part:
        return dataclasses.replace(part, **{field: part.default_of(field)}) if feature in part.FEATURES else part

    return config.map(Part, dropped)
