"""`.yalm` files: upstream's, and the extended profile of docs/reference/yalm.md."""

from __future__ import annotations

from ...storage.location import Location
from ..base import Reader, read_with


def _detect(location: Location) -> bool:
    return location.name.endswith(".yalm") and location.is_file()


READER = Reader("yalm", _detect, read_with(f"{__name__}.model"))
