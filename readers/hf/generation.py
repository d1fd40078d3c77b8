"""A Hugging Face folder's generation_config.json, and the order of its stop ids."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...canonical.generation import Generation
from ...canonical.tokenizer import Tokenizer
from ...common.errors import InputError
from ...common.fields import Fields
from ...runtime_formats.text import read_fields
from ...storage.location import Location


def generation_file(folder: Location) -> Fields | None:
    name = "generation_config.json"
    return read_fields(folder / name) if name in folder.names() else None


def with_main_stop_first(generation: Generation, tokenizer: Tokenizer | None) -> Generation:
    """Of several stop ids, the tokenizer's own ends a turn: Llama 3.1 lists it last."""
    if tokenizer and len(generation.stop_ids) > 1:
        with suppress(InputError):  # A damaged tokenizer is reported where it is needed, and may yet be replaced.
            eos = tokenizer.eos_id
            return replace(generation, stop_ids=tuple(sorted(generation.stop_ids, key=lambda id: id != eos)))
    return generation
