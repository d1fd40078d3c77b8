"""OpenNMT-py 3.x language models: one `.pt`, or a `.pt` beside safetensors shards."""

from __future__ import annotations

from ...common.errors import InputError
from ...storage.location import Location
from ..base import Reader, read_with


def _detect(location: Location) -> bool:
    if not location.name.endswith(".pt") or not location.is_file():
        return False
    from ...runtime_formats.torch.reader import read_torch

    try:
        saved = read_torch(location)
    except InputError:
        return True  # Reading reports the damage, as the reader of any other layout would.
    return isinstance(saved, dict) and {"vocab", "opt"} <= saved.keys()


READER = Reader("opennmt", _detect, read_with(f"{__name__}.model"))
