"""PEFT LoRA adapters, which are never passed over in silence. Every load looks for one; only `merge` reads it."""

from __future__ import annotations

import shlex

from ...common.errors import InputError
from ...common.fields import text
from ...runtime_formats.text import read_fields
from ...storage.location import Location

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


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


def adapter_beside(source: Location, lora: Location | None) -> tuple[str, ...]:
    """Warnings about an adapter in the source's folder. Nothing tells whether the weights there already contain it."""
    folder = source.folder
    if not is_adapter(folder) or (lora is not None and lora.folder.address == folder.address):
        return ()
    if lora is not None or (source.is_file() and source.name != "config.json"):
        return (f"The adapter in {folder} is not merged, although transformers would apply it.",)
    raise InputError(
        f"{folder} holds both a model and an adapter ({CONFIG}). To merge them, as transformers would, add --lora "
        f"{shlex.quote(str(folder))}. To export the weights as they are, give their file or index as the source."
    )
