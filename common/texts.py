"""What `--calibrate` and `--verify-text` take."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import InputError

Texts = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
"""A file, or from Python the texts themselves."""
BUILTIN = "builtin"
"""What `--calibrate` takes for the text that weightcast ships. A file of that name is ./builtin."""


def text_source(given: Any, flag: str) -> str | tuple[Any, ...]:
    """The path of a local file, or the items of a list."""
    if isinstance(given, str | os.PathLike):
        path = os.fspath(given)
        if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", path):
            raise InputError(f"{flag} takes a local file, not a {url[1]}:// address. Download it, and give its path.")
        return os.path.expanduser(path)
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise InputError(f"{flag} takes a file or a list of texts, not a value of type {type(given).__name__}.")
    items = tuple(given)
    if not items:
        raise InputError(f"{flag} is an empty list. Give it a few sentences or more.")
    if all(isinstance(item, str | os.PathLike) and os.path.isfile(item) for item in items):
        raise InputError(f"{flag} takes one file or a list of texts, not a list of files. Give a list of their texts.")
    return items
