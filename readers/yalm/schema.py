"""Checks JSON against a schema in which every key must be there, and no other.

A schema is a parser of `common.fields`, a dict of schemas, a list of one schema, or one of the classes here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...common.errors import InputError, suggestion
from ...common.fields import Fields
from ...runtime_formats.checks import AGAIN


@dataclass(frozen=True)
class Nullable:
    schema: Any


@dataclass(frozen=True)
class Choice:
    names: tuple[str, ...]


class Built:
    """An object whose keys are the arguments of `make`."""

    def __init__(self, make: Callable[..., Any], /, **keys: Any) -> None:
        self.make, self.keys = make, keys


@dataclass(frozen=True)
class OneOf:
    """An object whose key "kind" says what is built from its other keys."""

    kinds: Mapping[str, Built]


def parse(schema: Any, value: Any, origin: str, path: str) -> Any:
    """`value` with its scalars parsed and its lists as tuples."""
    match schema:
        case Nullable():
            return None if value is None else parse(schema.schema, value, origin, path)
        case Choice():
            if value not in schema.names:
                raise InputError(f"{origin}: {path} cannot be {value!r:.60}. {suggestion(str(value), schema.names)}")
            return value
        case Built():
            return schema.make(**parse(schema.keys, value, origin, path))
        case OneOf():
            keys = dict(Fields(value, origin, f"{path}.").values)
            kind = parse(Choice(tuple(schema.kinds)), keys.pop("kind", None), origin, f"{path}.kind")
            return parse(schema.kinds[kind], keys, origin, path)
        case [item_schema]:
            if not isinstance(value, list):
                raise InputError(f"{origin}: {path} must be a list. {AGAIN}")
            return tuple(parse(item_schema, item, origin, f"{path}.{index}") for index, item in enumerate(value))
        case dict():
            values = Fields(value, origin, f"{path}.").values
            if wrong := sorted(schema.keys() ^ values.keys()):
                fault = "lacks the" if wrong[0] in schema else "has the unknown"
                raise InputError(f"{origin}: {path} {fault} key {wrong[0]}. {AGAIN}")
            return {key: parse(inner, values[key], origin, f"{path}.{key}") for key, inner in schema.items()}
    return Fields({path: value}, origin).get(path, schema)
