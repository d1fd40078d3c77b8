"""Where two configs, or two parts of them, differ."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple


class Difference(NamedTuple):
    path: str
    ours: Any
    theirs: Any


def compare(ours: Any, theirs: Any, tolerance: float, path: str = "") -> Iterator[Difference]:
    """Paths are dotted field names, without positions in tuples. `tolerance` is relative, for floats."""
    if ours == theirs:
        return
    if dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        for name in (field.name for field in dataclasses.fields(ours)):
            yield from compare(getattr(ours, name), getattr(theirs, name), tolerance, f"{path}.{name}".lstrip("."))
    elif isinstance(ours, tuple) and len(ours) == len(theirs):
        for mine, other in zip(ours, theirs, strict=True):
            yield from compare(mine, other, tolerance, path)
    elif not (isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs, rel_tol=tolerance)):
        yield Difference(path, ours, theirs)
