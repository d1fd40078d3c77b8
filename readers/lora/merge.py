"""`--lora`: an adapter's weights, tokenizer and stop ids, laid over a model of any layout."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.generation import Generation
from ...canonical.model import Model
from ...common.coded import Coded
from ...storage.location import Location
from ..common.generation import read_generation
from ..hf.generation import generation_file
from ..tokenizers import find_tokenizer
from .adapter import Adapter, read_adapter
from .checkpoint import merge_checkpoint
from .tensors import merge_canonical

_TOKENIZER_SETTINGS = ("added_tokens.json", "chat_template.jinja", "tokenizer_config.json")


def merge_lora(model: Model, adapter: Location) -> Model:
    """The model with the adapter merged. The adapter's tokenizer and stop ids beat the base's."""
    folder = adapter.folder
    model = merge_adapter(model, read_adapter(adapter))
    tokenizer, warnings = find_tokenizer(folder), model.warnings
    if not tokenizer and (orphans := [name for name in folder.names() if name in _TOKENIZER_SETTINGS]):
        warnings += (
            Coded(
                "adapter-tokenizer-settings-unused",
                f"{folder / orphans[0]} is not used, as no tokenizer lies beside it. "
                "Copy the base's tokenizer.json there, or give --tokenizer.",
            ),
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


def merge_adapter(model: Model, adapter: Adapter) -> Model:
    """Into the checkpoint, if `export hf` may write that, so that what the canonical model leaves out is merged too."""
    checkpoint = model.as_stored
    reading = checkpoint.reading if checkpoint else None
    # Only a family can say in its config that a module has gained a bias.
    gains_biases = any("b_bias" in change.tensors for change in adapter.changes.values())
    is_canonical = reading and not reading.left_out and (reading.is_respelled or gains_biases)
    merged = merge_checkpoint(model, checkpoint, adapter) if checkpoint and not is_canonical else None
    merged = merged or merge_canonical(model, adapter)
    return replace(merged, warnings=(*merged.warnings, *adapter.settings.warnings()))


def _over(new: Generation, old: Generation) -> Generation:
    return Generation(
        old.bos_id if new.bos_id is None else new.bos_id,
        new.stop_ids,
        old.pad_id if new.pad_id is None else new.pad_id,
        new.settings or old.settings,
    )
