"""TensorRT-LLM checkpoints, by the rules of the loader in release 1.2."""

from __future__ import annotations

import re

from ...runtime_formats.text import read_json
from ...storage.location import Location
from ..base import Reader, read_with

RANK_FILE = re.compile(r"rank\d+\.(safetensors|engine)")


def _detect(location: Location) -> bool:
    if not location.is_dir():
        return bool(RANK_FILE.fullmatch(location.name))
    names = location.names()
    if any(RANK_FILE.fullmatch(name) for name in names):
        return True
    config = read_json(location / "config.json") if "config.json" in names else None
    return isinstance(config, dict) and ("pretrained_config" in config or {"architecture", "dtype"} <= config.keys())


READER = Reader("trtllm", _detect, read_with(f"{__name__}.model"))
