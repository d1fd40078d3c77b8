"""A folder that keeps its source's names and keys. It needs no knowledge of what the tensors compute."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, cast

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import ByNameModel, Model
from ...families.naming import Slots
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ..travel.needed import has_other_tokenizer
from .casting import dtypes_by_name
from .contents import Contents
from .other_parts import correct_draft_count
from .repairs import repaired
from .side_files import side_files, token_ids_for_config

_DTYPE_KEYS = ("dtype", "torch_dtype")
_OF_THE_SOURCE = ("transformers_weights", "_name_or_path")
"""Keys that describe the source's files. The second is often a path on the machine that trained it."""


def as_stored(model: Model, checkpoint: Checkpoint, asked: DType | None) -> Contents:
    """`asked` is --dtype."""
    config = _without_source_keys(checkpoint.config)
    if asked is not None or not model.folder:  # A module's config does not follow `module.to(dtype)`.
        config = _with_dtype(config, checkpoint.dtype if asked is None else asked)
    if has_other_tokenizer(model):
        ids = token_ids_for_config(model)
        config |= {key: value for key, value in ids.items() if key in config and value is not None}
    config = repaired(config, model, checkpoint)
    dtypes = dtypes_by_name(checkpoint, asked)
    notes = []
    if isinstance(model, ByNameModel):
        notes.append(f"It is exported by name, not modelled: {_first_sentence(model.reason)}")
    slots = checkpoint.reading.slots if checkpoint.reading else None
    contents = Contents(config, _tensors(checkpoint), dtypes, side_files(model, config), slots, notes)
    correct_draft_count(contents, model)
    return contents


def _without_source_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _OF_THE_SOURCE}
    return kept | {key: _without_source_keys(part) for key, part in kept.items() if isinstance(part, Mapping)}


def _tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those of a modelled family in the order of the forward pass, so that the bytes do not depend on the container."""
    stored = checkpoint.tensors
    if checkpoint.reading is None:
        return dict(stored)
    slots = cast(Slots, checkpoint.reading.slots)
    tensors = {name: stored[name] for name in slots if name in stored}
    tensors.update(stored)
    embed, head = map(slots.name_holding, ("embed.weight", "head.weight"))
    if checkpoint.reading.config.head.tied and embed in tensors:
        tensors.pop(head, None)  # A torch file lists both, though it stores the values once.
    return tensors


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0]


def _with_dtype(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """A wrapper's parts have configs of their own, which may state a dtype too."""

    def restated(section: Mapping[str, Any]) -> dict[str, Any]:
        parts = {k: restated(v) for k, v in section.items() if isinstance(v, Mapping) and "quant" not in k}
        return {**section, **parts, **{key: dtype.name for key in _DTYPE_KEYS if section.get(key)}}

    return restated(config) if any(map(config.get, _DTYPE_KEYS)) else restated(config) | {"dtype": dtype.name}
