"""The keys of a JSON object that we store, listed one by one.

A file is written from its schema and never from the fields of a class, so a new field changes no stored byte.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..common.fields import Fields, list_of

T = TypeVar("T")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Key:
    name: str
    """In the file, and also the attribute that holds the value."""
    kind: Callable[[Any], Any] | Schema[Any] | ListOf
    """A parser from `common.fields`, or the schema of what is nested here."""
    default: Any = _REQUIRED
    """What a missing key or null reads as."""
    always_written: bool = False
    """Otherwise the key is left out at its default, so that adding it changes no file that has no use for it."""

    def read(self, fields: Fields) -> Any:
        if self.default is not _REQUIRED and fields.raw(self.name) is None:
            return self.default
        if isinstance(self.kind, Schema):
            return self.kind.read(fields.section(self.name))
        if isinstance(self.kind, ListOf):
            prefix = f"{fields.prefix}{self.name}."
            entries = fields.get(self.name, list_of(lambda entry: Fields(entry, fields.origin, prefix)))
            return tuple(self.kind.schema.read(entry) for entry in entries)
        return fields.get(self.name, self.kind)

    def write(self, value: Any) -> Any:
        if isinstance(self.kind, Schema) and value is not None:
            return self.kind.write(value)
        if isinstance(self.kind, ListOf) and value is not None:
            return [self.kind.schema.write(item) for item in value]
        return value


@dataclass(frozen=True)
class Schema(Generic[T]):
    build: Callable[..., T]
    """Called with each key as a keyword."""
    keys: Sequence[Key]
    """In the order of the file."""

    def read(self, fields: Fields) -> T:
        """Unknown keys are ignored, as a later release may have added them."""
        return self.build(**{key.name: key.read(fields) for key in self.keys})

    def write(self, instance: T) -> dict[str, Any]:
        stored = {}
        for key in self.keys:
            value = getattr(instance, key.name)
            if key.always_written or value != key.default:
                stored[key.name] = key.write(value)
        return stored


@dataclass(frozen=True)
class ListOf:
    """A list of objects. It reads as a tuple."""

    schema: Schema[Any]


def mapping(value: Any) -> Mapping[str, Any]:
    """The kind of an object whose keys are free."""
    if not isinstance(value, Mapping):
        raise ValueError("an object")
    return value
