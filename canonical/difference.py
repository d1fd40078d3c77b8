"""Where two configs, or two parts of them, differ."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .parts.base import Part


class Difference(NamedTuple):
    path: str
    ours: Any
    theirs: Any


def compare(ours: Any, theirs: Any, tolerance: float, path: str = "") -> Iterator[Difference]:
    """Paths are dotted field names, from the nearest part that has a `GROUP`. `tolerance` is relative, for floats."""
    if ours == theirs:
        return
    if isinstance(ours, Part) and type(ours) is type(theirs):
        for name, value in ours.values().items():
            yield from compare(value, getattr(theirs, name), tolerance, f"{ours.GROUP or path}.{name}".lstrip("."))
    elif isinstance(ours, tuple) and len(ours) == len(theirs):
        for mine, other in zip(ours, theirs, strict=True):
            yield from compare(mine, other, tolerance, path)
    elif not (isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs, rel_tol=tolerance)):
        yield Difference(path, ours, theirs)
