"""What a config file states, as against the defaults behind it and the changes laid over it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from ...common.fields import Fields


def changed(fields: Fields, values: Mapping[str, Any]) -> Fields:
    """`fields` as if its file had these values."""
    return Fields({**fields.values, **values}, fields.origin, fields.prefix, fields.asked)


def with_defaults(fields: Fields, defaults: Mapping[str, Any]) -> Fields:
    return Fields(ChainMap(dict(fields.values), dict(defaults)), fields.origin, fields.prefix, fields.asked)


def is_stated(fields: Fields, key: str) -> bool:
    """Whether the file itself gives a value, rather than the defaults that lie behind it."""
    return fields.raw(key) is not None and key in getattr(fields.values, "maps", [fields.values])[0]
