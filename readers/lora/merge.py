"""`--lora`: an adapter's weights, tokenizer and stop ids, laid over a model of any layout."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.model import Generation, Model
from ...storage.location import Location
from ..common.generation import read_generation
from ..hf.generation import generation_file
from ..tokenizers import find_tokenizer
from .adapter import read_adapter
from .tensors import merge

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
