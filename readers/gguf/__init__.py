"""GGUF files: one, a split set, an Ollama blob, or the only model among a folder's files."""

from __future__ import annotations

import shlex

from ...common.errors import InputError, listing
from ...runtime_formats.gguf.layout import MAGIC, PART_NAME
from ...storage.location import Location
from ..base import Reader, read_with

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".distcp")
_OTHER_FILES = (".safetensors", ".pt", ".pth", ".json", ".yalm", ".onnx")


def _detect(location: Location) -> bool:
    """A folder that has other weights too is read from those, which are not quantised."""
    if not location.is_file():
        names = location.names()
        return any(map(_has_ending, names)) and not any(name.endswith(_OTHER_WEIGHTS) for name in names)
    if location.name.endswith(_OTHER_FILES):
        return False
    return _has_ending(location.name) or location.open().read(0, len(MAGIC)) == MAGIC


def _has_ending(name: str) -> bool:
    return name.lower().endswith(".gguf") and not name.startswith(".")


def _is_a_companion(name: str) -> bool:
    return "mmproj" in name.lower() or name.startswith("mtp-")


def model_file(location: Location) -> Location:
    """The file itself, or the one model in a folder. A split model counts once, and its companions count last."""
    if location.is_file():
        return location
    models: dict[str, str] = {}
    for name in filter(_has_ending, location.names()):
        models.setdefault(named["stem"] if (named := PART_NAME.fullmatch(name)) else name, name)
    names = [name for name in models.values() if not _is_a_companion(name)] or list(models.values())
    if not names:
        raise InputError(f"{location} holds no GGUF file.")
    if len(names) > 1:
        raise InputError(
            f"{location} holds several GGUF models: {listing(names, 40)}. "
            f"Choose one by giving its file as the source, such as {shlex.quote(str(location / names[0]))}"
        )
    return location / names[0]


READER = Reader("gguf", _detect, read_with(f"{__name__}.model"))
