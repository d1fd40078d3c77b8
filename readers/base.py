"""What a reader declares, and how `--set` reaches its config."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..canonical.model import Model
from ..common.errors import InputError, suggestion
from ..common.fields import Fields
from ..families.rules.rope_override import make_way
from ..storage.location import Location

Overrides = Mapping[str, Any]
"""From `--set`: keys of a Hugging Face config.json, dotted where they are nested, whatever the layout."""

KEEP_BOTH = "To keep both, use --set tie_word_embeddings=false."


@dataclass(frozen=True)
class Reader:
    name: str
    detect: Callable[[Location], bool]
    """Whether a folder, or a file that the user named, is in this layout. It goes by names and small files."""
    read: Callable[[Location, Overrides], Model]


def read_with(module: str) -> Callable[[Location, Overrides], Model]:
    """The function `read` of a module that is imported on first use, since every source passes many readers."""
    return lambda source, overrides: importlib.import_module(module).read(source, overrides)


@contextmanager
def overridden(config: Fields, overrides: Overrides) -> Iterator[Fields]:
    """Lend `config` with `overrides` laid over it. One that nothing has asked for by the end is an error.

    Null removes a key that the config has, whether anything would have read it or not.
    """
    values = copy.deepcopy(dict(config.values))
    removed = set()
    for key, value in overrides.items():
        had_it = _has(values, key)
        make_way(values, key, value)
        *sections, last = key.split(".")
        holder = values
        for section in sections:
            if not isinstance(holder.get(section), dict):
                holder[section] = {}
            holder = holder[section]
        holder[last] = value
        if value is None and had_it:
            removed.add(key)
        is_of_rope = sections and sections[-1] in ("rope_scaling", "rope_parameters")
        if value is None and (is_of_rope or last == "auto_map"):
            del holder[last]  # transformers takes a null there for a value.
    merged = Fields(values, config.origin + (" with --set" if overrides else ""), asked=removed)
    yield merged
    for key in overrides:
        if key not in merged.asked:
            raise InputError(f"--set {key} has no effect on this model. {suggestion(key, merged.asked)}")


def _has(values: Any, key: str) -> bool:
    first, _, rest = key.partition(".")
    return isinstance(values, dict) and first in values and (not rest or _has(values[first], rest))
