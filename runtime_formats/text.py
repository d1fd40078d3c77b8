"""Text, JSON and YAML files, in whichever encoding an editor saved them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import msgspec

from ..common import limits
from ..common.errors import InputError
from ..common.fields import Fields
from ..storage.location import Location

_CONTAINERS = frozenset({list, dict})
_CHARACTERS_AT_ONCE = 1 << 16
_YAML_BYTES = 1 << 20


def decode(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Line ends are left alone."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(file: Location, limit: int = limits.JSON_BYTES) -> str:
    return decode(file.read_bytes(limit), str(file))


def read_as_utf8(file: Location) -> bytes:
    """Without a byte-order mark, as transformers needs it."""
    data = file.read_bytes()
    return data if json.detect_encoding(data) == "utf-8" else decode(data, str(file)).encode(errors="replace")


def parse_json(data: bytes, name: str, tensor_level: int | None = None) -> Any:
    """`tensor_level` is how many lists or objects lie around each entry, in a file that lists tensors."""
    _check_value_count(data, name)
    with _parsing(data, name):
        value = json.loads(decode(data, name))
    _check_levels(value, name, tensor_level)
    return value


def parse_members(data: bytes | msgspec.Raw, name: str) -> dict[str, msgspec.Raw]:
    """The members of a large object in UTF-8, each checked but left as its text. What is no object has none."""
    if isinstance(data, bytes):
        _check_value_count(data, name)
    with _parsing(data, name):
        with suppress(msgspec.ValidationError):
            return msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        msgspec.json.decode(data, type=msgspec.Raw)  # It may be no JSON at all.
        return {}


def parse_member(member: msgspec.Raw, name: str) -> Any:
    with _parsing(member, name):
        value = msgspec.json.decode(member)
    _check_levels(value, name, None)
    return value


@contextmanager
def _parsing(data: bytes | msgspec.Raw, name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(name) from None
    except (ValueError, msgspec.DecodeError) as error:
        cause = f"is not valid JSON ({error})" if bytes(data).strip() else "is empty"
        raise InputError(f"{name} {cause}. Repair it, or download it again.") from None


def _check_value_count(data: bytes, name: str) -> None:
    """Before parsing, which can take 25 bytes of memory for each character.

    Every value follows a bracket, a brace or a comma. Those inside strings count too, as real files have few.
    """
    if len(data) > limits.JSON_VALUES and sum(map(data.count, b"[{,")) > limits.JSON_VALUES:
        raise limits.exceeded(f"{name} has over {limits.JSON_VALUES:,} values, the limit")


def _check_levels(value: Any, name: str, tensor_level: int | None) -> None:
    values, level = [value], 0
    while not _CONTAINERS.isdisjoint(map(type, values)):
        level += 1
        if level > limits.JSON_DEPTH:
            raise _too_deep(name)
        containers = [each for each in values if type(each) in _CONTAINERS]
        values = []
        for container in containers:
            values += container.values() if type(container) is dict else container
        if level == tensor_level and len(values) > limits.TENSORS:
            raise limits.exceeded(f"{name} lists over {limits.TENSORS:,} tensors, the limit")


def _too_deep(name: str) -> InputError:
    return limits.exceeded(f"{name} nests deeper than the limit of {limits.JSON_DEPTH} levels")


def read_json(file: Location, tensor_level: int | None = None) -> Any:
    return parse_json(file.read_bytes(), str(file), tensor_level)


def read_fields(file: Location, tensor_level: int | None = None) -> Fields:
    return Fields(read_json(file, tensor_level), str(file))


def read_yaml(file: Location, advice: str) -> Fields:
    """`advice` says what to do about a file that cannot be parsed."""
    import yaml

    try:
        return Fields(yaml.safe_load(read_text(file, _YAML_BYTES)), str(file))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        kind = "plain" if isinstance(error, yaml.constructor.ConstructorError) else "valid"
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} is not {kind} YAML ({cause}). {advice}") from None


def json_bytes(value: Any) -> bytes:
    """JSON as we write it for people to read."""
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def ascii_json(value: Any) -> bytes:
    """Compact JSON of many tensors' names and whole numbers. Other letters are escaped, which any parser takes."""
    data = msgspec.json.encode(value)
    return data if data.isascii() else json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def read_in_parts(path: str, flag: str) -> Iterator[str]:
    """A local file of any length that `flag` names. Each part ends with a line, unless that is very long."""
    with open_text(path, flag) as file:
        while part := file.read(_CHARACTERS_AT_ONCE):
            yield part + file.readline(_CHARACTERS_AT_ONCE)


@contextmanager
def open_text(path: str, flag: str) -> Iterator[TextIO]:
    """Open a local file that `flag` names."""
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with open(path, encoding=encoding) as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{flag} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{flag} {path} cannot be read: {error.strerror}.") from None
