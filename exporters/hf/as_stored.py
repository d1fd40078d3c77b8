"""A folder that keeps its source's names, keys and files. It needs no knowledge of what the tensors compute."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import Model
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ..companions import companion_files, token_ids
from .casting import dtypes_by_name
from .contents import Contents
from .side_files import is_tokenizer_file, side_files

GENERATION = "generation_config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def as_stored(model: Model, checkpoint: Checkpoint, asked: DType | None) -> Contents:
    """`asked` is --dtype."""
    config = {key: value for key, value in checkpoint.config.items() if key != "transformers_weights"}
    if asked is not None or not model.folder:  # A module's config does not follow `module.to(dtype)`.
        config = _with_dtype(config, checkpoint.dtype if asked is None else asked)
    if model.tokenizer and model.tokenizer is not checkpoint.tokenizer:
        config |= {key: value for key, value in token_ids(model).items() if key in config and value is not None}
    dtypes = dtypes_by_name(checkpoint, asked)
    tensors = dict(checkpoint.tensors)
    files, warnings = side_files(model.folder, checkpoint) if model.folder else ({}, [])
    notes = [] if model.is_modelled else [f"It is exported by name, not modelled: {_first_sentence(str(model.config))}"]
    slots = checkpoint.reading.slots if checkpoint.reading else None
    return Contents(config, tensors, dtypes, _with_the_users_text(files, model, checkpoint), slots, notes, warnings)


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0]


def _with_dtype(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """A wrapper's parts have configs of their own, which may state a dtype too."""

    def restated(section: Mapping[str, Any]) -> dict[str, Any]:
        parts = {k: restated(v) for k, v in section.items() if isinstance(v, Mapping) and "quant" not in k}
        return {**section, **parts, **{key: dtype.name for key in _DTYPE_KEYS if section.get(key)}}

    return restated(config) if any(map(config.get, _DTYPE_KEYS)) else restated(config) | {"dtype": dtype.name}


def _with_the_users_text(
    files: dict[str, bytes | Tensor], model: Model, checkpoint: Checkpoint
) -> dict[str, bytes | Tensor]:
    """The source's tokenizer and generation settings are copied, unless --tokenizer, --lora or --set gave others."""
    if model.tokenizer and model.tokenizer is not checkpoint.tokenizer:
        files = {name: file for name, file in files.items() if not is_tokenizer_file(name)}
        files |= model.tokenizer.files()
    elif model.tokenizer and model.tokenizer.kind == "tokenizer.json":  # The same, as transformers 4 reads them too.
        files = {**files, **{name: data for name, data in model.tokenizer.files().items() if name in files}}
    is_set = any(key.endswith("_token_id") for key in model.origin.overrides)
    is_in_memory = not model.folder and (model.generation.stop_ids or model.generation.settings)
    if model.generation != checkpoint.generation or is_set or is_in_memory:
        files = {**files, GENERATION: companion_files(model)[GENERATION]}
    return files
