"""What trainers save. Every load looks here, so only the names of files are known until a checkpoint is read.

`folders` finds a checkpoint, `forms` opens its container, and `model` gives its tensors a config and their meaning.
"""

from __future__ import annotations

from ...canonical.model import Model
from ...storage.location import Location
from ..base import Overrides, Reader
from .folders import PLAIN, find_container


def detect(source: Location) -> bool:
    found = find_container(source)
    return found is not None and found.form != PLAIN


def read(source: Location, overrides: Overrides) -> Model:
    from .model import read_run

    return read_run(source, overrides, config=None)


READER = Reader("trainers", detect, read)
