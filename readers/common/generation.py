"""Special token ids and sampling defaults, from config.json and generation_config.json."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from ...canonical.generation import Generation
from ...common.fields import Fields, boolean, integer, list_of, number
from ...runtime_formats.text import read_fields
from ...storage.location import Location

_NOT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
NEUTRAL_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **dict.fromkeys(("min_p", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), None),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length"), 0),
    "do_sample": False,
    "top_k": 50,
    "num_beams": 1,
}
"""The settings that change which tokens are drawn, each with transformers' default."""
_KINDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("do_sample", "use_cache"), boolean),
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_beams", "top_k"), integer),
    **dict.fromkeys(("length_penalty", "min_p", "repetition_penalty", "temperature", "top_p", "typical_p"), number),
}


def read_generation(configs: Sequence[Fields], generation: Fields | None) -> Generation:
    """The first of `configs` to give an id wins, and the stop ids are those of all. Class defaults are never used."""

    def ids(key: str) -> tuple[int, ...]:
        found = (value for fields in configs for value in fields.get(key, list_of(integer), ()))
        return tuple(dict.fromkeys(value for value in found if value >= 0))  # Early Llama files say -1 for none.

    return Generation(
        next(iter(ids("bos_token_id")), None),
        ids("eos_token_id"),
        next(iter(ids("pad_token_id")), None),
        _settings(generation) if generation else _settings_in(configs),
    )


def _settings(fields: Fields) -> dict[str, Any]:
    keys = (key for key, value in fields.values.items() if _is_set(value) and not key.startswith("_"))
    settings = {key: fields.get(key, _KINDS.get(key, lambda value: value)) for key in keys if key not in _NOT_SETTINGS}
    if settings.get("top_k", 0) < 0:
        settings["top_k"] = 0  # vLLM switches it off with -1, on which transformers fails.
    return settings


def _settings_in(configs: Sequence[Fields]) -> dict[str, Any]:
    """Before generation_config.json they stood in config.json, where transformers 4 also saves all their defaults."""
    stated = (Fields({k: v for k, v in each.values.items() if k in NEUTRAL_SAMPLING}, each.origin) for each in configs)
    settings = ChainMap(*map(_settings, stated))
    return {key: value for key, value in settings.items() if value != NEUTRAL_SAMPLING[key]}


def _is_set(value: Any) -> bool:
    """Null, NaN and infinity all switch a setting off, and JSON has only the first."""
    try:
        return json.dumps(value, allow_nan=False) != "null"
    except (TypeError, ValueError):
        return False


def generation_file(folder: Location) -> Fields | None:
    name = "generation_config.json"
    return read_fields(folder / name) if name in folder.names() else None
