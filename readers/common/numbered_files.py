"""The numbered files of one checkpoint, in the layouts of training code."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...common.errors import InputError, listing
from ...storage.location import Location

MOST_FILES = 100_000


def require_files(folder: Location, names: Iterable[str]) -> list[Location]:
    """The files of these names, or one error that lists all those missing."""
    names, present = list(names), set(folder.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the checkpoint's {len(names)} weight files: {listing(missing, 20)}. "
            "Download or copy them into that folder."
        )
    return [folder / name for name in names]


def count_numbered(folder: Location, pattern: re.Pattern[str]) -> int:
    """How many files there must be, if those that `pattern` matches are numbered from 0 by its group."""
    return max((int(match[1]) + 1 for name in folder.names() if (match := pattern.fullmatch(name))), default=0)
