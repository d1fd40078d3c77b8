"""The files that tell a server about a model's text, as Hugging Face names them."""

from __future__ import annotations

from ..canonical.model import Model
from ..runtime_formats.text import json_bytes


def companion_files(model: Model) -> dict[str, bytes]:
    """generation_config.json, and the tokenizer's files if there is a tokenizer."""
    generation, stops = model.generation, model.generation.stop_ids
    ids = {
        "bos_token_id": generation.bos_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": generation.pad_id,
    }
    settings = {**generation.settings, **{key: value for key, value in ids.items() if value is not None}}
    return {**(model.tokenizer.files() if model.tokenizer else {}), "generation_config.json": json_bytes(settings)}
