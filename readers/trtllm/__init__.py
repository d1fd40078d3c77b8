"""TensorRT-LLM checkpoints, by the rules of the loader in release 1.2."""

from __future__ import annotations

from ...canonical.model import DecoderModel
from ...runtime_formats.text import read_json
from ...storage.location import Location
from ..base import Overrides, Reader
from .files import RANK_FILE


def _detect(location: Location) -> bool:
    if not location.is_dir():
        return bool(RANK_FILE.fullmatch(location.name))
    names = location.names()
    if any(RANK_FILE.fullmatch(name) for name in names):
        return True
    config = read_json(location / "config.json") if "config.json" in names else None
    return isinstance(config, dict) and ("pretrained_config" in config or {"architecture", "dtype"} <= config.keys())


def _read(location: Location, overrides: Overrides) -> DecoderModel:
    from .model import read  # Every source passes through this module, so it imports little.

    return read(location, overrides)


READER = Reader("trtllm", _detect, _read)
