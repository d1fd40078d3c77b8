"""`.yalm` files: upstream's, and the extended profile of docs/reference/yalm.md."""

from __future__ import annotations

from ...canonical.model import DecoderModel
from ...storage.location import Location
from ..base import Overrides, Reader


def _detect(location: Location) -> bool:
    return location.name.endswith(".yalm") and location.is_file()


def _read(location: Location, overrides: Overrides) -> DecoderModel:
    from .model import read  # Most sources pass through this module, so it imports little.

    return read(location, overrides)


READER = Reader("yalm", _detect, _read)
