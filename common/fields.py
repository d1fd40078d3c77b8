"""Typed access to a parsed config file, as people and tools really write them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from .errors import InputError

T = TypeVar("T")
D = TypeVar("D")
_REQUIRED: Any = object()


class Fields:
    """A JSON object that knows its file, and which keys were asked for.

    Numbers may be written as floats or strings. A missing key or null gives the default, and is an error if there is
    none; `key in fields` tells the two apart.
    """

    def __init__(self, values: Any, origin: str, prefix: str = "", asked: set[str] | None = None) -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{origin}: {prefix.rstrip('.') or 'the file'} must be an object, not {_shown(values)}.")
        self.values: Mapping[str, Any] = values
        self.origin, self.prefix = origin, prefix
        self.asked = set() if asked is None else asked
        """The dotted name of every key looked up, in nested objects too."""

    def __contains__(self, key: str) -> bool:
        self.asked.add(self.prefix + key)
        return key in self.values

    def raw(self, key: str) -> Any:
        return self.values[key] if key in self else None

    def section(self, key: str) -> Fields:
        """A nested object: an empty one if it is missing or null."""
        values = self.raw(key)
        return Fields({} if values is None else values, self.origin, f"{self.prefix}{key}.", self.asked)

    @overload
    def get(self, key: str, kind: Callable[[Any], T]) -> T: ...
    @overload
    def get(self, key: str, kind: Callable[[Any], T], default: D) -> T | D: ...
    def get(self, key: str, kind: Callable[[Any], Any], default: Any = _REQUIRED) -> Any:
        """The value as `kind`: `integer`, `count`, `number`, `boolean`, `text`, or `list_of` one of them."""
        value = self.raw(key)
        if value is None and default is _REQUIRED:
            raise InputError(f"{self.origin} gives no {self.prefix}{key}. Add it to that file.")
        try:
            return default if value is None else kind(value)
        except ValueError as error:
            raise InputError(f"{self.origin}: {self.prefix}{key} must be {error}, not {_shown(value)}.") from None


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(parsed := float(value)):
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number")


def integer(value: Any) -> int:
    try:
        if (parsed := number(value)).is_integer() and abs(parsed) < 2**53:
            return int(parsed)
    except ValueError:
        pass
    raise ValueError("a whole number")


def count(value: Any) -> int:
    if (parsed := integer(value)) < 1:
        raise ValueError("1 or more")
    return parsed


def byte_count(value: Any) -> int:
    """Bytes, or a number with a unit: GB is 10**9 and GiB is 2**30, as in transformers."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(value).strip().upper()):
        amount, prefix, binary = match.groups(" ")
        if size := int(float(amount) * (1024 if binary == "I" else 1000) ** " KMGT".index(prefix)):
            return size
    raise ValueError("a size such as 5GB or 500MiB")


def boolean(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise ValueError("true or false")
    return spelling in ("true", "1", "1.0")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def list_of(kind: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """A list of `kind`. A single value counts as a list of one."""
    return lambda value: tuple(kind(item) for item in (value if isinstance(value, list | tuple) else [value]))


def _shown(value: Any) -> str:
    shown = json.dumps(value, default=str)
    return shown if len(shown) <= 60 else shown[:57] + "..."
