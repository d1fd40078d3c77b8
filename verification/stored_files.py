"""The files beside a Hugging Face folder's weights against those of its source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from ..canonical.checkpoint import Checkpoint
from ..canonical.model import Model
from ..common.errors import InputError
from ..runtime_formats.checks import AGAIN
from ..runtime_formats.safetensors import read_safetensors
from ..runtime_formats.text import as_utf8
from ..storage.location import Location

_NEEDED = re.compile(
    r"(.*/)?(\w*config\.json|modules\.json)|.*\.(py|jinja|model|tiktoken)|(vocab|merges|tokenizer)\..*"
)
"""What a consumer opens if it is there."""
_NOT_COPIED = re.compile(
    r"(config|generation_config|adapter_config|mlx_lora_config|weightcast)\.json|zero_to_fp32\.py|.*\.index\.json"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"
)
_OF_THE_TOKENIZER = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|merges|tekken|chat_template|additional_chat|spiece|tiktoken).*"
)
_NO_MODULE = re.compile(r"(consolidated|adapter_model|optimizer|scheduler|pytorch_model)\b.*|.*-\d+-of-\d+.*")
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
    for name, is_loaded in _paths(folder, export):
        if _NOT_COPIED.fullmatch(name) or name in checkpoint.weight_files:
            continue
        if is_replaced and _OF_THE_TOKENIZER.fullmatch(name):
            continue
        if not (export / name).is_file():
            if is_loaded and (_NEEDED.fullmatch(name) or _is_further_module(folder / name, checkpoint)):
                faults.append(f"{export} lacks the source's {name}. {AGAIN}")
        elif _are_same(export / name, folder / name):
            same += 1
        elif not (source.tokenizer and name in _RESPELLED):
            faults.append(f"{export / name} differs from the source's. {AGAIN}")
    return FileComparison(same, faults)


def _paths(folder: Location, export: Location) -> Iterator[tuple[str, bool]]:
    """Each file of the source that may have travelled, and whether it lies where a consumer looks."""
    modules = (folder / "modules.json").read_bytes() if "modules.json" in folder.names() else b""
    for name in folder.names():
        is_loaded = name == "additional_chat_templates" or f'"{name}"'.encode(errors="replace") in modules
        if (folder / name).is_file():
            yield name, not name.startswith(".")
        elif is_loaded or (export / name).is_dir():
            yield from ((path, is_loaded) for path in _below(folder / name, name, _MOST_LEVELS))


def _below(place: Location, path: str, levels: int) -> Iterator[str]:
    if place.is_file():
        yield path
    for name in place.names() if levels else ():
        if not name.startswith("."):
            yield from _below(place / name, f"{path}/{name}", levels - 1)


def _is_further_module(file: Location, checkpoint: Checkpoint) -> bool:
    """Weights that no index lists, and that are not another copy of the model's."""
    if not file.name.endswith(".safetensors") or _NO_MODULE.fullmatch(file.name):
        return False
    try:
        return checkpoint.tensors.keys().isdisjoint(read_safetensors(file).tensors)
    except InputError:
        return False


def _are_same(copy: Location, original: Location) -> bool:
    if copy.name.endswith((".json", ".jinja")):
        return as_utf8(copy.read_bytes(), str(copy)) == as_utf8(original.read_bytes(), str(original))
    return all(ours == theirs for ours, theirs in zip_longest(_blocks(copy), _blocks(original)))


def _blocks(file: Location) -> Iterator[bytes]:
    source = file.open()
    return (source.read(offset, _BLOCK) for offset in range(0, source.size, _BLOCK))
