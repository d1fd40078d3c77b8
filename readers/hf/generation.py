"""Special token ids and sampling defaults, from config.json and generation_config.json."""

from __future__ import annotations

from collections.abc import Sequence

from ...canonical.fields import Fields, integer, list_of
from ...canonical.model import Generation

_NOT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")


def read_generation(configs: Sequence[Fields], generation: Fields | None) -> Generation:
    """The first of `configs` to give an id wins, and the stop ids are those of all. Class defaults are never used."""

    def ids(key: str) -> tuple[int, ...]:
        found = (value for fields in configs for value in fields.get(key, list_of(integer), ()))
        return tuple(dict.fromkeys(value for value in found if value >= 0))  # Early Llama files say -1 for none.

    stated = generation.values if generation else {}
    settings = {key: stated[key] for key in stated if key not in _NOT_SETTINGS and not key.startswith("_")}
    return Generation(
        next(iter(ids("bos_token_id")), None),
        ids("eos_token_id"),
        next(iter(ids("pad_token_id")), None),
        {key: value for key, value in settings.items() if value is not None},
    )
