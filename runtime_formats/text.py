"""Text and JSON files, in whichever encoding an editor saved them."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

from ..canonical import limits
from ..canonical.errors import InputError
from ..canonical.fields import Fields
from .storage.location import Location


def decode(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Line ends are left alone."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def parse_json(data: bytes, name: str, shallow: Container[str] = ()) -> Any:
    """The depth check passes over the keys in `shallow`: huge tables, whose entries the caller checks anyway."""
    try:
        value = json.loads(decode(data, name))
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        cause = f"is not valid JSON ({error})" if data.strip() else "is empty"
        raise InputError(f"{name} {cause}. Repair it, or download it again.") from None

    def values(node: dict[str, Any]) -> list[Any]:
        return [child for key, child in node.items() if key not in shallow]

    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.JSON_DEPTH):
        children = (child for node in level for child in (values(node) if type(node) is dict else node))
        level = [child for child in children if type(child) is dict or type(child) is list]
    if level:
        raise _too_deep(name)
    return value


def read_json(file: Location) -> Any:
    return parse_json(file.read_bytes(), str(file))


def read_fields(file: Location) -> Fields:
    return Fields(read_json(file), str(file))


def json_bytes(value: Any) -> bytes:
    """JSON as we write it for people to read."""
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} nests deeper than the limit of {limits.JSON_DEPTH} levels. Download it again.")
