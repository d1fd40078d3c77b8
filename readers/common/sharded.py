"""What the layouts of training code share: numbered files, and settings that no file holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides

MOST_FILES = 100_000


def guess(overrides: Overrides, key: str, value: object, what: str) -> list[str]:
    """The warning for a guess, unless `--set` has given the value or the object that holds it."""
    if key in overrides or key.partition(".")[0] in overrides:
        return []
    return [
        Coded(
            "value-assumed",
            f"The checkpoint does not store {what}: assumed {value}. If that is wrong, use --set {key}=VALUE.",
        )
    ]


def require_files(folder: Location, names: Iterable[str]) -> Iterator[Location]:
    """The files of these names, or one error that lists all those missing."""
    names, present = list(names), set(folder.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the checkpoint's {len(names)} weight files: {listing(missing, 20)}. "
            "Download or copy them into that folder."
        )
    return (folder / name for name in names)


def count_numbered(folder: Location, pattern: re.Pattern[str]) -> int:
    """How many files there must be, if those that `pattern` matches are numbered from 0 by its group."""
    return max((int(match[1]) + 1 for name in folder.names() if (match := pattern.fullmatch(name))), default=0)


def matrix(tensors: Mapping[str, Tensor], name: str, origin: object) -> Tensor:
    """A tensor whose shape gives some of the model's sizes."""
    if name not in tensors or len(tensors[name].shape) != 2 or not tensors[name].size:
        raise InputError(f"{origin} holds no matrix {name}. It holds: {listing(tensors)}.")
    return tensors[name]
