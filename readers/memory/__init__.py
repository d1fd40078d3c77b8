"""A model in memory, as at the end of training: a transformers module, or a state dict with its config.

Nothing is copied, moved or changed. The weights are read when the export runs.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...common.fields import Fields
from ...runtime_formats.text import read_fields
from ...runtime_formats.torch.reader import state_dict
from ...storage.resolve import locate
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..hf import read_model
from ..trainers.config import with_values
from ..trainers.published import without_a_base
from .modules import Walk, unwrapped
from .tensors import Holder


def read_memory(source: Any, config: Any, overrides: Overrides) -> Model:
    generation, architecture, hold = None, None, Holder()
    is_untied = False
    if isinstance(source, Mapping):
        raw = _of_state_dict(source, hold)
    elif hasattr(source, "named_children"):
        module = unwrapped(source)
        raw = Walk(hold).tensors(module)
        config = getattr(module, "config", None) if config is None else config
        raw, is_untied = _with_ties_stored_once(raw, getattr(module, "all_tied_weights_keys", None) or {})
        architecture = type(module).__name__
        if settings := getattr(module, "generation_config", None):
            generation = Fields(settings.to_diff_dict(), "The model's generation_config")
    else:
        raise InputError(
            f"A {type(source).__name__} is not a source. Give a path, a hub id, a transformers model or a state dict."
        )
    fields = _fields(config)
    # A module's config names its class only once it has been saved, and may name the one it was loaded from.
    if architecture and re.search(r"For[A-Z]|Model$", architecture):
        fields = with_values(fields, {"architectures": [architecture]})
    if is_untied:
        fields = _untied(fields)
    model = read_model(fields, generation, overrides, lambda final: without_a_base(raw, final.values), "The model")
    dtype = hold.main_dtype if model.source_dtype is None and isinstance(model, DecoderModel) else model.source_dtype
    return replace(model, layout="memory", source_dtype=dtype)


def _of_state_dict(source: Mapping[Any, Any], hold: Holder) -> dict[str, Tensor]:
    if adapter := next((name for name in map(str, source) if ".lora_" in name), None):
        raise InputError(
            f"The state dict holds an adapter's tensors, such as {adapter}, but not their scale. "
            "Pass the PEFT model itself, or the base with lora=ADAPTER."
        )
    return state_dict({str(name): hold(str(name), values) for name, values in source.items()}, "The state dict")


def _with_ties_stored_once(raw: dict[str, Tensor], ties: Mapping[str, str]) -> tuple[dict[str, Tensor], bool]:
    """`ties` gives the original of each copy. Also tells whether an adapter has parted them, so that all must stay."""
    pairs = {copy: original for copy, original in ties.items() if copy in raw and original in raw}
    if any(raw[copy] is not raw[original] for copy, original in pairs.items()):
        return raw, True
    return {name: tensor for name, tensor in raw.items() if name not in pairs}, False


def _untied(config: Fields) -> Fields:
    untied = {"tie_word_embeddings": False}
    text = config.values.get("text_config")
    return with_values(config, {**untied, "text_config": {**text, **untied}} if text else untied)


def _fields(config: Any) -> Fields:
    if config is None:
        raise InputError("The weights come without a config. Add config=: a transformers config, a dict or a path.")
    if isinstance(config, str | os.PathLike):
        place = locate(config)
        return read_fields(place / "config.json" if place.is_dir() else place)
    return Fields(config.to_dict() if hasattr(config, "to_dict") else config, "The model's config")
