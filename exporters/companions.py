"""The files that tell a server about a model's text, as Hugging Face names them."""

from __future__ import annotations

from ..canonical.model import Model
from ..runtime_formats.text import json_bytes


def companion_files(model: Model) -> dict[str, bytes]:
    """generation_config.json, and the tokenizer's files if there is a tokenizer."""
    ids = {key: value for key, value in token_ids(model).items() if value is not None}
    settings = json_bytes({**model.generation.settings, **ids})
    return {**(model.tokenizer.files() if model.tokenizer else {}), "generation_config.json": settings}


def token_ids(model: Model) -> dict[str, object]:
    generation, stops = model.generation, model.generation.stop_ids
    return {
        "bos_token_id": generation.bos_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": generation.pad_id,
    }
