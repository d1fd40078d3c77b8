"""PEFT LoRA adapters, which are never passed over in silence. Every load looks for one; only `merge` reads it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import text
from ...runtime_formats.text import read_fields
from ...storage.location import Location

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MOST_NAMES = 1024


def is_adapter(location: Location) -> bool:
    """Whether this is an adapter's folder, or one of its files."""
    return location.name in (CONFIG, *WEIGHTS) if location.is_file() else CONFIG in location.names()


def adapter_as_source(adapter: Location) -> InputError:
    config = adapter.folder / CONFIG
    base = read_fields(config).get("base_model_name_or_path", text, None) if config.is_file() else None
    hint = f" (its config names {base!r})" if base else ""
    return InputError(
        f"{adapter} is a PEFT adapter, not a whole model. Give its base model as the source{hint}, "
        f"and add --lora {shlex.quote(str(adapter))}."
    )


def adapter_beside(source: Location, loras: Sequence[Location]) -> tuple[str, ...]:
    """Warnings about adapters in the source's folder. Nothing tells whether the weights there already contain them."""
    folder = source.folder
    merged = {lora.folder.address for lora in loras if not lora.name.lower().endswith(".gguf")}
    warnings = [_not_merged(place) for place in _adapters_below(source) if place.address not in merged]
    if not is_adapter(folder) or folder.address in merged:
        return tuple(warnings)
    if source.is_file() and source.name != "config.json":
        return (_not_merged(folder), *warnings)
    order = " before any other --lora" if loras else ""
    raise InputError(
        f"{folder} holds both a model and an adapter ({CONFIG}). To merge them, as transformers would, add --lora "
        f"{shlex.quote(str(folder))}{order}. To take the weights as they are, give their file or index as the source."
    )


def _adapters_below(source: Location) -> list[Location]:
    """A file without a config beside it has no folder of its own, and what lies there may be any model's."""
    names = source.folder.names()
    if source.is_file() and "config.json" not in names:
        return []
    places = (source.folder / name for name in names[:_MOST_NAMES] if "." not in name)
    return [place for place in places if CONFIG in place.names()]


def _not_merged(adapter: Location) -> Coded:
    return Coded(
        "adapter-not-merged",
        f"The adapter in {adapter} is not merged. If the model needs it, add --lora {shlex.quote(str(adapter))}.",
    )
