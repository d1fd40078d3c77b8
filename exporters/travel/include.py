"""`--include`: the files that the user's patterns match."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator, Sequence

from ...common.errors import InputError
from ...storage.location import Location
from .folder import files_below, visible_names
from .kinds import is_loaded_as_weights


def included(folder: Location, patterns: Sequence[str], written: Collection[str]) -> Iterator[str]:
    """`written` has the names of the export's own files."""
    for pattern in patterns:
        found = _matching(folder, pattern)
        if not found:
            raise InputError(f"--include {pattern} matches no file in {folder}. Correct it, or leave it out.")
        if mixed := next((name for name in found if name not in written and is_loaded_as_weights(name)), None):
            raise InputError(
                f"--include {pattern} matches {mixed}, which a consumer would mix up with the export's own weights. "
                "Give a narrower pattern."
            )
        yield from found


def _matching(folder: Location, pattern: str) -> list[str]:
    """As in a shell, `*` stays within one folder and passes over hidden files. A folder that matches is taken whole."""
    first, _, rest = pattern.removeprefix("./").partition("/")
    if first == "**":
        tails = (rest or "*", f"*/{rest or '*'}")
        return [path for path in files_below(folder) if any(fnmatch.fnmatchcase(path, tail) for tail in tails)]
    names = [name for name in folder.names() if name == first or fnmatch.fnmatchcase(name, first)]
    if rest:
        return [f"{name}/{path}" for name in names for path in _matching(folder / name, rest)]
    hidden = [name for name in names if first.startswith(".") and name.startswith(".") and (folder / name).is_file()]
    return [*files_below(folder, filter(set(visible_names(folder)).__contains__, names)), *hidden]
