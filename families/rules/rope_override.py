"""`--set` for rope, whose settings a config may state in several places."""

from __future__ import annotations

from typing import Any

from .rope import NEOX_KEYS
from .rope_scaling import PLAIN
from .window import FULL, SLIDING


def make_way(values: dict[str, Any], key: str, value: Any) -> None:
    """Before `--set` sets a key of a config, see to its other spellings, which would contradict it."""
    head, _, rest = key.partition(".")
    if head == "text_config" and isinstance(values.get(head), dict):
        return make_way(values[head], rest, value)
    gathered = _object(values.get("rope_parameters"))
    main = _object(gathered.get(FULL, gathered))
    usual = rest if head == "rope_parameters" else NEOX_KEYS.get(key, key)
    if usual in PLAIN and value is not None:  # Removing one spelling leaves the others.
        names = {usual, *(name for name, meaning in NEOX_KEYS.items() if meaning == usual)}
        for holder in (values, main, _object(values.get("rope_scaling"))):
            holder.update(dict.fromkeys(names & holder.keys(), value))
    elif key == "rope_local_base_freq" and value is not None:
        _object(gathered.get(SLIDING)).pop("rope_theta", None)
    elif head == "rope_scaling" and main.get("rope_type") != "proportional":  # That kind is no scaling.
        scaling = {name: main.pop(name) for name in list(main) if name not in (*PLAIN, SLIDING)}
        values[head] = values.get(head) or (scaling if set(scaling) - {"rope_type"} else None)
        if main is gathered:
            values.update({name: main[name] for name in PLAIN if name in main and values.get(name) is None})


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
