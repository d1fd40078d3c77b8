"""Merging an adapter into a checkpoint as it is stored, and reading the result at whichever depth it allows."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import Model
from ...common.errors import UnsupportedError
from ...runtime_formats.quantized import decode, is_quantized, undeclared
from ...runtime_formats.quantized.declaration import SIDE_FILES, refuse_rounding_at_run_time, stated_in
from ...storage.location import Location
from ..hf.model import read_again
from .adapter import Adapter
from .by_name import UnknownModulesError
from .ends import Ends, merge_named
from .names import Names, key_of
from .places import Parameters, QuantisedError

_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings?|embed_in|embeddings?|tokens_embed|embed|shared|w)\.weight$"
)
_HEAD = re.compile(
    r"(lm_head(\.decoder)?|output(_projection)?|proj_out|lm_loss|decoder|cls\.predictions\.decoder|pred_layer\.proj"
    r"|generator_lm_head)\.weight"
)


def merge_checkpoint(model: Model, checkpoint: Checkpoint, adapter: Adapter) -> Model:
    """A quantised checkpoint stays so if the adapter changes only its plain tensors, as in gpt-oss's attention."""
    if not is_quantized(checkpoint.tensors):  # Its consumer would round the adapter's change away.
        refuse_rounding_at_run_time(stated_in(checkpoint.fields))
    try:
        merged = read_again(model, _merged(checkpoint, adapter))
        return replace(merged, quantization=model.quantization)
    except (QuantisedError, UnknownModulesError) as error:
        if not is_quantized(checkpoint.tensors):
            raise
        try:
            plain, losses = _dequantised(checkpoint, model.folder)
        except UnsupportedError as refusal:
            raise UnsupportedError(f"{error} {refusal}") from None
    merged = read_again(model, _merged(plain, adapter))
    quantization = replace(model.quantization, base=checkpoint)
    return replace(merged, warnings=(*merged.warnings, *losses), quantization=quantization)


def _dequantised(checkpoint: Checkpoint, folder: Location | None) -> tuple[Checkpoint, list[str]]:
    reading = checkpoint.reading
    found = decode(checkpoint.tensors, checkpoint.fields, folder, checkpoint.where, by_name=reading is None)
    floats, _ = found.floats_for(reading.slots if reading else {})
    files = (*checkpoint.weight_files, *SIDE_FILES)
    plain = replace(checkpoint, config=undeclared(checkpoint.config), tensors=floats, weight_files=files)
    return plain, list(found.losses())


def _merged(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    config, names = copy.deepcopy(dict(checkpoint.config)), Names(checkpoint.config)
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    ends = _ends(checkpoint, names, adapter, text_config.get("vocab_size"))
    tied_head = {ends.head: checkpoint.tensors[ends.embedding]} if ends and ends.head not in checkpoint.tensors else {}
    parameters = Parameters({**checkpoint.tensors, **tied_head}, names)
    # peft corrects this key by the class of each module. In a model with both kinds, it tells of the last one.
    stated = adapter.settings.fields.raw("fan_in_fan_out") is True and "auto_map" in config

    def is_transposed(name: str) -> bool:
        return names.is_conv1d(name) or (stated and name not in (ends or ()))

    merge_named(parameters, adapter, ends, is_transposed, str(config.get("model_type")))
    tensors = parameters.tensors
    if ends and tensors[ends.head] is not tensors[ends.embedding]:
        if any(tensors[name] is not checkpoint.tensors.get(name) for name in ends):
            _untie(config, text_config, bool(tied_head))
    elif ends and tied_head:
        del tensors[ends.head]
    if ends and (size := tensors[ends.embedding].rows) != checkpoint.tensors[ends.embedding].rows:
        for section in (config, text_config):
            section.update({"vocab_size": size} if section is text_config or "vocab_size" in section else {})
    return replace(checkpoint, config=config, tensors=tensors, reading=None)


def _untie(config: dict[str, Any], text_config: dict[str, Any], was_tied: bool) -> None:
    for section in (config, text_config):
        if was_tied or section.get("tie_word_embeddings"):
            section["tie_word_embeddings"] = False


def _ends(checkpoint: Checkpoint, names: Names, adapter: Adapter, vocabulary: object) -> Ends | None:
    """None if the model has no lm_head, or its tables cannot be told. Only a tied one goes without a stored head."""
    keys = {name: names.key_of_stored(name) for name, tensor in checkpoint.tensors.items() if len(tensor.shape) == 2}
    tables = [name for name, key in keys.items() if _EMBEDDING.search(key)]
    if len(tables) > 1:
        tables = [name for name in tables if checkpoint.tensors[name].rows == vocabulary]
    if len(tables) != 1:
        return None
    if head := next((name for name, key in keys.items() if _HEAD.fullmatch(key)), None):
        return Ends(tables[0], head)
    if not _has_tied_head(checkpoint.config):
        return None
    named = (f"{module}.weight" for module in adapter.changes)
    head = next((name for name in named if _HEAD.fullmatch(key_of(name))), "lm_head.weight")
    is_nested = tables[0].startswith("language_model.model.")
    return Ends(tables[0], f"language_model.{key_of(head)}" if is_nested else head)


def _has_tied_head(config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures")
    return not classes or re.search(r"CausalLM|LMHead|ConditionalGeneration|MaskedLM|Decoder", str(classes)) is not None
