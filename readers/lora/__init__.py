"""PEFT LoRA adapters: merged into a model of any layout, and never passed over in silence."""

from __future__ import annotations

import shlex
from dataclasses import replace

from ...canonical.errors import InputError
from ...canonical.fields import text
from ...canonical.model import Generation, Model
from ...runtime_formats.storage.location import Location
from ...runtime_formats.text import read_fields
from ..hf.generation import generation_file, read_generation
from ..tokenizers import find_tokenizer
from .adapter import CONFIG, is_adapter, read_adapter
from .merge import merge

__all__ = ["adapter_as_source", "adapter_beside", "is_adapter", "merge_lora"]

_TOKENIZER_SETTINGS = ("added_tokens.json", "chat_template.jinja", "tokenizer_config.json")


def merge_lora(model: Model, adapter: Location) -> Model:
    """The model with the adapter merged. The adapter's tokenizer and stop ids beat the base's."""
    folder = adapter.folder
    model = merge(model, read_adapter(adapter), str(adapter))
    tokenizer, warnings = find_tokenizer(folder), model.warnings
    if not tokenizer and (orphans := [name for name in folder.names() if name in _TOKENIZER_SETTINGS]):
        warnings += (
            f"{folder / orphans[0]} is not used, as no tokenizer lies beside it. "
            "Copy the base's tokenizer.json there, or give --tokenizer.",
        )
    generation = model.generation
    if file := generation_file(folder):
        own = read_generation([file], file)
        generation = _over(replace(own, stop_ids=own.stop_ids or generation.stop_ids), generation)
    if tokenizer:
        eos = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        stop_ids = tuple(dict.fromkeys((*eos, *generation.stop_ids)))
        generation = _over(Generation(tokenizer.bos_id, stop_ids, tokenizer.pad_id), generation)
    return replace(model, tokenizer=tokenizer or model.tokenizer, generation=generation, warnings=warnings)


def _over(new: Generation, old: Generation) -> Generation:
    return Generation(
        old.bos_id if new.bos_id is None else new.bos_id,
        new.stop_ids,
        old.pad_id if new.pad_id is None else new.pad_id,
        new.settings or old.settings,
    )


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
