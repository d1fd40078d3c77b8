"""The exceptions that weightcast raises. Each message names the culprit, the cause and the way out."""

from __future__ import annotations

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

_URL = re.compile(r"(?<![A-Za-z0-9])([A-Za-z][A-Za-z0-9]+://?)(?:[^\s/?]*:[^\s/?]*@)?([^\s?]*)(?:\?\S*[^\s.,:;)'\"])?")
"""The scheme, a user with a password, the address and the query. A URL that was taken for a path has one slash."""


class WeightcastError(Exception):
    """Base of every error that weightcast raises on purpose."""

    exit_code = 1


class StorageError(WeightcastError):
    """Reading or writing failed while working: a full disk, a lost connection."""


class DiskFullError(StorageError):
    """There is no room for the output."""


class InputError(WeightcastError):
    """The source, an option or the output path is refused."""

    exit_code = 2


class AccessError(InputError):
    """A hub or a store denies access. Credentials expire, so a job that meets this midway keeps its work."""


class UnsupportedError(InputError):
    """The input is sound, but the target cannot express it."""


class VerificationError(WeightcastError):
    """An export does not match its source or its manifest."""

    exit_code = 3


def damaged(name: object, cause: str, state: str = "damaged") -> InputError:
    """For a file that a download or a copy has spoilt."""
    return InputError(f"{name} is {state}: {cause}. Download or copy it again.")


def without_secrets(message: str) -> str:
    """The message with the passwords and queries of its URLs left out, since that is where signatures travel."""
    return _URL.sub(r"\1\2", message)


def listing(names: Iterable[object], limit: int = 6) -> str:
    """Join names for a message, counting those beyond `limit`."""
    items = [str(name) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or else lists them."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known: {listing(known, 40)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which the extra '{extra}' installs: "
            f"run pip install '.[{extra}]' in a clone of weightcast."
        ) from error
