"""Which files of a Hugging Face folder hold the weights, and their tensors under their own names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...canonical.checkpoint import WEIGHT_SUFFIXES
from ...common.errors import InputError, listing
from ...common.fields import Fields, text
from ...runtime_formats.file_sets import all_tensors
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor

INDEX = ".index.json"
ENTRIES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
"""In transformers' order of preference. Nothing is globbed: folders hold second copies and optimiser states too."""
_AGAIN = "Download the checkpoint again."
_SHARD = re.compile(r"(.+?)(\.\w+)?-\d+-of-\d+(\.\w+)?(\.safetensors|\.bin)")


class WeightFiles(NamedTuple):
    tensors: dict[str, Tensor]
    files: tuple[str, ...]


def entry_file(source: Location, config: Fields) -> Location:
    """The weight file or index to read: the one that the user named, else the one that transformers would take."""
    folder = source.folder
    if source.is_file() and source.name.endswith(WEIGHT_SUFFIXES):
        shard = _SHARD.fullmatch(source.name)
        return _index_of(folder, shard) if shard else source
    if named := config.get("transformers_weights", text, None):
        return folder / named
    names = folder.names()
    if found := next((name for name in ENTRIES if name in names), None):
        return folder / found
    others = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    if shard := next(filter(None, map(_SHARD.fullmatch, others)), None):
        return _index_of(folder, shard)
    from ..common.unreadable import refuse_foreign

    refuse_foreign(folder)
    hint = f"If the weights are in {listing(others)}, give that file as the source." if others else "Fetch them."
    raise InputError(f"{folder} has a config.json but no weights: none of {listing(ENTRIES)}. {hint}")


def read_weights(entry: Location) -> WeightFiles:
    """The tensors of one weight file, or of all the files that an index names."""
    if not entry.name.endswith(".json"):
        return WeightFiles(read_file(entry), (entry.name,))
    listed: dict[str, list[str]] = defaultdict(list)
    for name, file in _homes(entry).items():
        listed[file].append(name)
    if not listed:
        raise InputError(f"{entry} has no weight_map, so it names no tensors. Download it again.")
    shards = {entry.parent / name: name for name in sorted(listed)}
    if missing := [name for shard, name in shards.items() if not shard.is_file()]:
        raise InputError(
            f"{entry} names {len(shards)} files, and these are missing: {listing(missing, 12)}. Download them."
        )

    def read_shard(shard: Location) -> dict[str, Tensor]:
        held, names = read_file(shard), listed.pop(shards[shard])  # The next shard reuses the memory of these names.
        # A torch file's tensors have lost what a trainer's wrappers put into their names, so only their count tells.
        can_compare = shard.name.endswith(".safetensors") or len(held) < len(names)
        if can_compare and (absent := [name for name in names if name not in held]):
            raise InputError(f"{entry} lists tensors that are not in {shard.name}: {listing(absent, 3)}. {_AGAIN}")
        return held

    return WeightFiles(all_tensors(shards, read_shard, _AGAIN), (entry.name, *shards.values()))


def _homes(index: Location) -> Mapping[str, str]:
    """The file of each tensor."""
    listed = read_fields(index, tensor_level=2).section("weight_map")
    if set(map(type, listed.values.values())) <= {str}:
        return listed.values
    return {name: listed.get(name, text) for name in listed.values}


def read_file(file: Location) -> dict[str, Tensor]:
    if file.name.endswith(".safetensors"):
        return read_safetensors(file).tensors
    from ...runtime_formats.torch.reader import read_state_dict  # slow to import, and seldom needed

    return read_state_dict(file)


def _index_of(folder: Location, shard: re.Match[str]) -> Location:
    stem, variant, later_variant, suffix = shard.groups("")
    index = folder / f"{stem}{suffix}.index{variant or later_variant}.json"
    if not index.is_file():
        raise InputError(f"{folder / shard.string} is one shard of several, and {index.name} is missing. Download it.")
    return index
