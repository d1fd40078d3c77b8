"""The files beside a Hugging Face folder's weights against those of its source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from ..canonical.model import Model
from ..readers.common.checks import AGAIN
from ..runtime_formats.text import as_utf8
from ..storage.location import Location

_NEEDED = re.compile(
    r"(.*/)?(\w*config\.json|modules\.json)|.*\.(py|jinja|model|tiktoken)|(vocab|merges|tokenizer)\..*"
)
"""What a consumer opens if it is there."""
_NOT_COPIED = re.compile(
    r"(config|generation_config|adapter_config|weightcast)\.json|zero_to_fp32\.py|.*\.index\.json"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"
)
_OF_THE_TOKENIZER = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|merges|tekken|chat_template|additional_chat|spiece|tiktoken).*"
)
_RESPELLED = ("tokenizer_config.json", "tokenizer.json")
_BLOCK = 4 << 20
_MOST_LEVELS = 8


class FileComparison(NamedTuple):
    same: int
    faults: list[str]


def compare_files(export: Location, source: Model) -> FileComparison:
    """A tokenizer that the user replaced, or that an export respells, is left to step 5."""
    checkpoint, folder = source.checkpoint, source.folder
    if folder is None or checkpoint is None:
        return FileComparison(0, [])
    is_replaced = source.tokenizer is not None and source.tokenizer is not checkpoint.tokenizer
    same, faults = 0, []
    for name in _paths(folder, export, _module_paths(folder), _MOST_LEVELS):
        if _NOT_COPIED.fullmatch(name) or name in checkpoint.weight_files:
            continue
        if is_replaced and _OF_THE_TOKENIZER.fullmatch(name):
            continue
        if not (export / name).is_file():
            faults += [f"{export} lacks the source's {name}. {AGAIN}"] if _NEEDED.fullmatch(name) else []
        elif _are_same(export / name, folder / name):
            same += 1
        elif not (source.tokenizer and name in _RESPELLED):
            faults.append(f"{export / name} differs from the source's. {AGAIN}")
    return FileComparison(same, faults)


def _module_paths(folder: Location) -> bytes:
    return (folder / "modules.json").read_bytes() if "modules.json" in folder.names() else b""


def _paths(folder: Location, export: Location, modules: bytes, levels: int) -> Iterator[str]:
    """Of the source's subfolders, only those that the export has, or must have."""
    for name in (name for name in folder.names() if not name.startswith(".") and name != "__pycache__"):
        is_needed = name == "additional_chat_templates" or f'"{name}"'.encode(errors="replace") in modules
        if (folder / name).is_file():
            yield name
        elif levels and (is_needed or (export / name).is_dir()):
            yield from (f"{name}/{path}" for path in _paths(folder / name, export / name, b"", levels - 1))


def _are_same(copy: Location, original: Location) -> bool:
    if copy.name.endswith((".json", ".jinja")):
        return as_utf8(copy.read_bytes(), str(copy)) == as_utf8(original.read_bytes(), str(original))
    return all(ours == theirs for ours, theirs in zip_longest(_blocks(copy), _blocks(original)))


def _blocks(file: Location) -> Iterator[bytes]:
    source = file.open()
    return (source.read(offset, _BLOCK) for offset in range(0, source.size, _BLOCK))
