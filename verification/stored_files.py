"""The files beside a Hugging Face folder's weights against those of its source."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from ..canonical.model import DecoderModel, Model
from ..exporters.travel.kinds import is_tokenizer_file
from ..exporters.travel.needed import model_files
from ..runtime_formats.checks import AGAIN
from ..runtime_formats.local_paths import without_local_paths
from ..runtime_formats.text import read_as_utf8
from ..storage.location import Location
from .export import Export
from .loaded_files import loaded_files

_RESPELLED = ("tokenizer_config.json", "tokenizer.json")
_BLOCK = 4 << 20


class FileComparison(NamedTuple):
    same: int
    faults: list[str]


def is_from_before_forms(export: Export) -> bool:
    """Whether a release wrote it that recorded no `form`. Those rewrote most configs, and copied other files."""
    return export.manifest is not None and "form" not in export.manifest.job.options


def compare_files(export: Export, source: Model) -> FileComparison:
    """The generation settings, and a tokenizer that weightcast can read, are judged by what they mean elsewhere."""
    folder, ours = export.location.folder, export.model.checkpoint
    if source.folder is None or ours is None:
        return FileComparison(0, [])
    same, faults = 0, []
    for name in dict.fromkeys([*model_files(source, ours.config), *loaded_files(folder, source.folder)]):
        is_read = source.tokenizer is not None and isinstance(source, DecoderModel) and is_tokenizer_file(name)
        if is_read or name == "generation_config.json":
            continue
        if not (folder / name).is_file():
            if not is_from_before_forms(export):
                faults.append(f"{folder} lacks the source's {name}. {AGAIN}")
        elif _are_same(folder / name, source.folder / name):
            same += 1
        elif not (source.tokenizer and name in _RESPELLED):
            faults.append(f"{folder / name} differs from the source's. {AGAIN}")
    return FileComparison(same, faults)


def _are_same(copy: Location, original: Location) -> bool:
    if copy.name.endswith((".json", ".jinja")):
        texts = (without_local_paths(copy.name, read_as_utf8(file)) for file in (copy, original))
        return len(set(texts)) == 1
    return all(ours == theirs for ours, theirs in zip_longest(_blocks(copy), _blocks(original)))


def _blocks(file: Location) -> Iterator[bytes]:
    source = file.open()
    return (source.read(offset, _BLOCK) for offset in range(0, source.size, _BLOCK))
